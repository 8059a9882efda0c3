"""Stop strings in a text that arrives in pieces."""

from collections.abc import Sequence


class StopScanner:
    """Holds back only what could still become a stop string, so it never looks at text that it has let through."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._held = ""
        self.found: str | None = None

    def feed(self, piece: str, last: bool = False, armed: bool = True) -> str:
        """The text that is now safe to send. Nothing may be fed once one is `found`.

        A stop string that is completed while the scanner is not `armed` passes as ordinary text.
        """
        text = self._held + piece
        # A match that lies wholly in the held text was completed earlier, and let pass.
        places = ((text.find(stop, max(0, len(self._held) - len(stop) + 1)), stop) for stop in self._stops)
        if armed and (found := [(at, stop) for at, stop in places if at >= 0]):
            at, self.found = min(found)
            return text[:at]
        safe = len(text) if last or not self._stops else 0
        while safe < len(text) and not any(stop.startswith(text[safe:]) for stop in self._stops):
            safe += 1
        self._held = text[safe:]
        return text[:safe]
