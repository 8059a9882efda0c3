"""Grammar sources for the trial compile. They are apart from its tests because the helper process imports them."""

import json
import time


class Text:
    """A grammar that is given in full."""

    markers = ()
    constraint_field = "field"

    def __init__(self, grammar=""):
        self.grammar = grammar

    def to_grammar(self, special_ids):
        return self.grammar


class Literal(Text):
    def __init__(self, text):
        super().__init__(f"start: {json.dumps(text)}")


class Recursive(Text):
    def to_grammar(self, special_ids):
        return self.to_grammar(special_ids)


class Endless(Text):
    def to_grammar(self, special_ids):
        while True:
            pass


class Blocked(Text):
    """Waits until it is released. It signals through files in `folder`."""

    def __init__(self, folder):
        self.folder = folder

    def has_started(self):
        return (self.folder / "started").exists()

    def release(self):
        (self.folder / "released").touch()

    def to_grammar(self, special_ids):
        (self.folder / "started").touch()
        while not (self.folder / "released").exists():
            time.sleep(0.02)
        return 'start: "released"'
