"""What OpenAI's chat and text completions have in common: choices, in an envelope."""

from abc import abstractmethod
from collections import defaultdict
from collections.abc import AsyncIterator
from typing import ClassVar

from pydantic import Field

from freetoken.message import TextMsg, TokenLogprob, Usage
from freetoken.protocol.base import Adapter, Event, Generation
from freetoken.protocol.blocks import Blocks
from freetoken.protocol.body import Body, Json
from freetoken.protocol.usage import timings, total_usage
from freetoken.runtime import limits


class StreamOptions(Body):
    include_usage: bool = False


class ChoicesAdapter(Adapter):
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]
    opening: ClassVar[Json | None] = None  # how each choice of a stream opens, before any text

    stream_options: StreamOptions = StreamOptions()
    n: int = Field(1, ge=1, le=limits.CHOICES)
    speculation_trace: bool = False

    @abstractmethod
    def choice(self, reply: TextMsg) -> Json: ...

    @abstractmethod
    def chunk(self, piece: TextMsg, so_far: Blocks) -> Json: ...

    def whole(self, generation: Generation, choices: list[TextMsg]) -> Json:
        usages = [each.usage for each in choices if each.usage]
        return self._envelope(generation) | {
            "choices": [_numbered(self.choice(each), each) for each in choices],
            "usage": total_usage(usages, self.n),
            "timings": timings(usages, self.n),
        }

    async def events(self, generation: Generation) -> AsyncIterator[Event]:
        include_usage = self.stream_options.include_usage
        envelope = self._envelope(generation) | ({"usage": None} if include_usage else {})
        if self.opening:
            for index in range(generation.choices):
                yield None, envelope | {"choices": [_numbered(self.opening, TextMsg(index, []))]}
        ended: dict[int, Usage] = {}
        blocks: defaultdict[int, Blocks] = defaultdict(Blocks)
        async for piece in generation.events:
            chunk = envelope | {"choices": [_numbered(self.chunk(piece, blocks[piece.uid]), piece)]}
            if piece.usage:
                ended[piece.uid] = piece.usage
            if len(ended) == generation.choices:
                usages = [ended[index] for index in range(generation.choices)]
                if include_usage:
                    yield None, chunk
                    chunk = envelope | {"choices": [], "usage": total_usage(usages, self.n)}
                yield None, chunk | {"timings": timings(usages, self.n)}
            elif piece.parts or piece.logprobs or piece.trace or piece.finish_reason:
                yield None, chunk
        yield None, "[DONE]"

    def _envelope(self, generation: Generation) -> Json:
        return {
            "id": f"{self.id_prefix}-{generation.id}",
            "object": self.chunk_object if self.stream else self.whole_object,
            "created": generation.created,
            "model": generation.model,
        }


def token_text(token: TokenLogprob) -> str:
    """OpenAI escapes a token that is not whole characters, which also keeps such tokens distinct as keys."""
    try:
        return token.raw.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token.raw)


def _numbered(choice: Json, reply: TextMsg) -> Json:
    if reply.trace:
        choice = choice | {
            "speculation_trace": {"tokens": reply.trace.tokens, "timings": timings([reply.trace.usage], 1)}
        }
    return {"index": reply.uid, **choice, "finish_reason": reply.finish_reason}
