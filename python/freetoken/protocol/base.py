"""What an API is: a request that can become the engine's, and that knows how its reply is spelled."""

import time
import uuid
from abc import abstractmethod
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from typing import TypeAlias

from freetoken.errors import RequestError
from freetoken.message import SamplingDefaults, TextMsg, TokenizeMsg
from freetoken.protocol.body import Json
from freetoken.protocol.errors import error_body
from freetoken.protocol.fields import GenerationBody

Event: TypeAlias = tuple[str | None, Json | str]  # its name, and its data


@dataclass(frozen=True)
class Generation:
    """A request that the engine has accepted."""

    model: str
    choices: int
    prompt_tokens: int  # of the first prompt
    events: AsyncIterator[TextMsg]  # in which `uid` is the number of the choice
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    created: int = field(default_factory=lambda: int(time.time()))


class Adapter(GenerationBody):
    @abstractmethod
    def to_engine(self, defaults: SamplingDefaults) -> TokenizeMsg: ...

    @abstractmethod
    def whole(self, generation: Generation, choices: list[TextMsg]) -> Json:
        """From one message for each choice, which holds all of it."""

    @abstractmethod
    def events(self, generation: Generation) -> AsyncIterator[Event]: ...

    def rendered(self, prompts: list[list[int]]) -> Json | list[Json]:
        """The reply of its /render route, as vLLM's is where a router looks."""
        return {"token_ids": prompts[0]}

    def failure(self, error: RequestError) -> Event:
        """What ends a stream that cannot go on."""
        return None, error_body(error)
