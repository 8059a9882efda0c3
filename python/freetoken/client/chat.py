"""A conversation with a server, streamed to the terminal."""

import re

from rich.console import Console

from freetoken.client.connection import Connection, Json
from freetoken.errors import StartupError

_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # all but tab and newline


def escape_control_characters(text: str) -> str:
    """A model's output must not be able to move the cursor, retitle the window or set the clipboard."""
    text = text.replace("\r", "")
    return _CONTROL_CHARACTER.sub(lambda match: f"\\x{ord(match[0]):02x}", text)


class Conversation:
    """Only the assistant's answers go to standard output. Reasoning and notes go to standard error."""

    def __init__(self, server: Connection, fields: Json, system_prompt: str | None) -> None:
        self._server = server
        self._fields = fields | {"stream": True, "stream_options": {"include_usage": True}}
        self._system_messages = [{"role": "system", "content": system_prompt}] if system_prompt else []
        self._history: list[Json] = []
        self._stderr = Console(stderr=True)

    def clear(self) -> None:
        self._history.clear()

    def print_note(self, text: str, end: str = "\n") -> None:
        self._stderr.out(escape_control_characters(text), style="dim", end=end, highlight=False)

    def send(self, text: str) -> None:
        """Send a user message and print the reply.

        An interrupted reply stays in the history as far as it got. A message that got no answer is left out.
        """
        user_message = {"role": "user", "content": text}
        answer_parts: list[str] = []
        try:
            summary = self._stream_reply([*self._system_messages, *self._history, user_message], answer_parts)
        finally:
            if answer_parts:
                self._history.append(user_message)
                self._history.append({"role": "assistant", "content": "".join(answer_parts)})
                print(flush=True)
        self.print_note(f"[{summary}]")

    def _stream_reply(self, messages: list[Json], answer_parts: list[str]) -> str:
        """Print the reply as it arrives, appending its content to `answer_parts`. Returns a one-line summary."""
        timings: Json = {}
        finish_reason = None
        in_reasoning = False
        for chunk in self._server.stream("/v1/chat/completions", self._fields | {"messages": messages}):
            timings = chunk.get("timings") or timings
            for choice in chunk.get("choices") or ():
                finish_reason = choice.get("finish_reason") or finish_reason
                delta = choice.get("delta") or {}
                reasoning = delta.get("reasoning_content")
                content = delta.get("content")
                if reasoning:
                    self.print_note(reasoning, end="")
                    in_reasoning = True
                if in_reasoning and (content or finish_reason):
                    self.print_note("\n")
                    in_reasoning = False
                if content:
                    answer_parts.append(content)
                    print(escape_control_characters(content), end="", flush=True)  # Rich would turn tabs into spaces
        if not finish_reason:
            raise StartupError(f"{self._server.url} ended the stream before the reply")
        return _summarize_reply(timings, finish_reason)


def _summarize_reply(timings: Json, finish_reason: str) -> str:
    parts = []
    if "predicted_per_second" in timings:
        parts.append(f"{timings.get('predicted_n')} tokens")
        parts.append(f"{timings['predicted_per_second']:.1f} tok/s")
    if timings.get("draft_n"):
        parts.append(f"{timings.get('draft_n_accepted')} of {timings['draft_n']} drafts accepted")
    if finish_reason == "length":
        parts.append("cut off at its limit")
    return ", ".join(parts) or finish_reason
