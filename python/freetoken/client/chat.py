"""A conversation with a server, shown on a terminal as it is written."""

import re

from rich.console import Console

from freetoken.client.connection import Connection, Json
from freetoken.errors import StartupError

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """A model must not be able to move the cursor, retitle the window or set the clipboard."""
    return _CONTROLS.sub(lambda match: "" if match[0] == "\r" else ascii(match[0])[1:-1], text)


class Conversation:
    def __init__(self, server: Connection, fields: Json, system: str | None) -> None:
        self._server = server
        self._fields = fields | {"stream": True, "stream_options": {"include_usage": True}}
        self._opening = [{"role": "system", "content": system}] if system else []
        self._turns: list[Json] = []
        self._asides = Console(stderr=True)

    def clear(self) -> None:
        self._turns.clear()

    def aside(self, text: str, end: str = "\n") -> None:
        """All but the answers go to standard error."""
        self._asides.out(printable(text), style="dim", end=end, highlight=False)

    def say(self, text: str) -> None:
        """If the reply is interrupted, what came of it is kept. A message that got no answer is forgotten."""
        asked, answer = {"role": "user", "content": text}, list[str]()
        try:
            ending = self._stream([*self._opening, *self._turns, asked], answer)
        finally:
            if answer:
                self._turns += [asked, {"role": "assistant", "content": "".join(answer)}]
                print(flush=True)
        self.aside(f"[{ending}]")

    def _stream(self, messages: list[Json], answer: list[str]) -> str:
        """Returns the line that follows the reply."""
        timings: Json = {}
        finish_reason, thinking = None, False
        for chunk in self._server.stream("/v1/chat/completions", self._fields | {"messages": messages}):
            timings = chunk.get("timings") or timings
            for choice in chunk.get("choices") or ():
                delta, finish_reason = choice.get("delta") or {}, choice.get("finish_reason") or finish_reason
                if thought := delta.get("reasoning_content"):
                    self.aside(thought, end="")
                    thinking = True
                if thinking and (delta.get("content") or finish_reason):
                    self.aside("\n")
                    thinking = False
                if content := delta.get("content"):
                    answer.append(content)
                    print(printable(content), end="", flush=True)  # Rich would turn tabs into spaces
        if not finish_reason:
            raise StartupError(f"{self._server.url} ended the stream before the reply")
        return ", ".join(_figures(timings) + ["cut off at its limit"] * (finish_reason == "length")) or finish_reason


def _figures(timings: Json) -> list[str]:
    figures = []
    if "predicted_per_second" in timings:
        figures += [f"{timings.get('predicted_n')} tokens", f"{timings['predicted_per_second']:.1f} tok/s"]
    if timings.get("draft_n"):
        figures.append(f"{timings.get('draft_n_accepted')} of {timings['draft_n']} drafts accepted")
    return figures
