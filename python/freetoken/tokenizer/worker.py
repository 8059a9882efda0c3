"""What the tokenizer process does with each message."""

import asyncio
import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, TypeAlias

from msgspec.structs import replace

from freetoken.errors import RequestError
from freetoken.message import (
    AbortMsg,
    AcceptedMsg,
    Chat,
    ConvertMsg,
    DetokenizeMsg,
    ErrorMsg,
    GenerateMsg,
    Message,
    ReadyMsg,
    TokenizeMsg,
)
from freetoken.tokenizer.detokenize import DetokenizeManager, Reply
from freetoken.tokenizer.dialect import Dialect
from freetoken.tokenizer.echo import Echo
from freetoken.tokenizer.encode import Encoder
from freetoken.tokenizer.overlap import Overlap

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

log = logging.getLogger(__name__)

Send: TypeAlias = Callable[[list[Message]], None]


class TokenizerWorker:
    """Lives on an event loop. Prompts are encoded on other threads, so that a long one stalls no stream."""

    _encoder: Encoder  # from the scheduler's ReadyMsg, which comes before any request

    def __init__(
        self, tokenizer: "PreTrainedTokenizerBase", dialect: Dialect, to_server: Send, to_scheduler: Send
    ) -> None:
        self._dialect = dialect
        self._tokenizer = tokenizer
        self._to_server = to_server
        self._to_scheduler = to_scheduler
        self._replies = DetokenizeManager(tokenizer)
        self._constraint_threads = ThreadPoolExecutor(4)  # their own, so that slow grammars delay no plain prompt
        self._encoding: dict[int, asyncio.Task[None]] = {}

    def handle(self, messages: list[Message]) -> None:
        self._to_server([reply for msg in messages if (reply := self._handle(msg))])

    def _handle(self, msg: Message) -> Message | None:
        match msg:
            case DetokenizeMsg():
                text = self._replies.advance(msg)
                if text and text.finish_reason and not msg.finished:  # a stop string
                    self._to_scheduler([AbortMsg(msg.uid)])
                return text
            case TokenizeMsg() | ConvertMsg():
                self._encoding[msg.uid] = asyncio.create_task(self._answer(msg))
            case AbortMsg() if msg.uid in self._encoding:
                self._encoding.pop(msg.uid).cancel()
            case AbortMsg():
                self._to_scheduler([msg])
            case ErrorMsg():
                self._replies.discard(msg.uid)
                return msg
            case ReadyMsg():
                self._encoder = Encoder(self._tokenizer, self._dialect, msg)
                return replace(msg, summary=f"{msg.summary}, {self._dialect}") if self._tokenizer.chat_template else msg
        return None

    async def _answer(self, msg: TokenizeMsg | ConvertMsg) -> None:
        try:
            work = self._submit(msg) if isinstance(msg, TokenizeMsg) else asyncio.to_thread(self._encoder.convert, msg)
            self._to_server([await work])
        except Exception as error:
            if not isinstance(error, RequestError):
                log.exception("request %d failed while encoding", msg.uid)
            self._to_server([ErrorMsg.of(msg.uid, error)])
        finally:
            self._encoding.pop(msg.uid, None)

    async def _submit(self, msg: TokenizeMsg) -> Message:
        has_tools = any(isinstance(prompt, Chat) and prompt.tools for prompt in msg.prompts)
        threads = self._constraint_threads if msg.constraint or has_tools else None
        choices = await asyncio.get_running_loop().run_in_executor(threads, self._prepare, msg)
        for request, reply in choices:
            self._replies.open(request.uid, reply)
        self._to_scheduler([request for request, _ in choices])
        return AcceptedMsg(msg.uid, len(choices[0][0].prompt_ids))

    def _prepare(self, msg: TokenizeMsg) -> list[tuple[GenerateMsg, Reply]]:
        vocabulary, params, choices = self._replies.vocabulary, msg.params, []
        for index, (request, outline) in enumerate(self._encoder(msg)):
            prompt, ids = msg.prompts[index // msg.n], request.prompt_ids
            given = prompt if isinstance(prompt, str) else None
            echo = Echo(vocabulary, ids, given, params.prompt_logprobs) if msg.echo else None
            overlap = Overlap(request.prediction_ids, request.prediction_length) if request.prediction_ids else None
            continues = not isinstance(prompt, Chat) or prompt.ending == "prefill"
            reply = Reply(vocabulary, ids, continues, msg.stop, params.min_tokens, echo, overlap, outline)
            choices.append((request, reply))
        return choices
