"""Writing a grammar in llguidance's dialect of Lark. Each method returns an expression."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from llguidance import LLMatcher

from freetoken.grammar.schema import loosened

# One layout: a model cannot then run on in whitespace, and most punctuation is forced, so drafted.
JSON_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_ANY = "/(?s:.*)/"


class Lark:
    def __init__(self, special_ids: Mapping[str, int]) -> None:
        """Grammars can name special tokens only by id. `special_ids` has those among the markers."""
        self._special_ids = special_ids
        self._rules: list[str] = []

    def finish(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._rules])

    def text(self, text: str) -> str:
        return json.dumps(text, ensure_ascii=False)

    def marker(self, marker: str) -> str:
        return f"<[{self._special_ids[marker]}]>" if marker in self._special_ids else self.text(marker)

    def without(self, marker: str) -> str:
        """Any text that does not hold the marker."""
        return self._define("TEXT", f"{_ANY} & ~({_ANY} {self.text(marker)} {_ANY})")

    def through(self, marker: str) -> str:
        """Any text, to the end of the marker's first appearance."""
        if marker in self._special_ids:
            return f"{self.without(marker)} {self.marker(marker)}"
        return self._define("through", f"{_ANY} {self.text(marker)}", "[lazy]")

    def either(self, options: Iterable[str]) -> str:
        return self._define("either", " | ".join(options))

    def json(self, schema: dict[str, Any], strict: bool) -> str:
        """Unless it is `strict`, as much of a schema is enforced as llguidance can."""
        layout = {"x-guidance": JSON_LAYOUT | {"lenient": not strict}}
        for attempt in [schema] if strict else [schema, loosened(schema), {"type": schema.get("type", "object")}]:
            expression = f"%json {json.dumps(layout | attempt)}"
            if strict or not LLMatcher.validate_grammar(f"start: {expression}"):
                break
        return self._define("json", expression)

    def _define(self, kind: str, expression: str, options: str = "") -> str:
        name = f"{kind}_{len(self._rules)}"
        self._rules.append(f"{name}{options}: {expression}")
        return name
