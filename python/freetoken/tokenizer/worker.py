"""What the tokenizer process does with each message."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TYPE_CHECKING, TypeAlias

import msgspec
from msgspec.structs import replace

from freetoken.chat.capabilities import Dialect
from freetoken.chat.length import PIECE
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
from freetoken.runtime.logs import failure
from freetoken.tokenizer.detokenize import DetokenizeManager, Reply
from freetoken.tokenizer.encode import Encoder
from freetoken.tokenizer.prepare import prepare

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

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
        self._slow_lane = ThreadPoolExecutor(4)  # for grammars and long texts, so that they delay no plain prompt
        self._request_ids: dict[int, str] = {}  # of the replies under way
        self._encoding: dict[int, asyncio.Task[None]] = {}

    def handle(self, messages: list[Message]) -> None:
        self._to_server([reply for msg in messages if (reply := self._handle(msg))])

    def _handle(self, msg: Message) -> Message | None:
        match msg:
            case DetokenizeMsg():
                return self._detokenize(msg)
            case TokenizeMsg() | ConvertMsg():
                self._encoding[msg.uid] = asyncio.create_task(self._answer(msg))
            case AbortMsg() if msg.uid in self._encoding:
                self._encoding.pop(msg.uid).cancel()
            case AbortMsg():
                self._to_scheduler([msg])
            case ErrorMsg():
                self._replies.discard(msg.uid)
                self._request_ids.pop(msg.uid, None)
                return msg
            case ReadyMsg():
                self._encoder = Encoder(self._tokenizer, self._dialect, msg)
                return replace(msg, summary=f"{msg.summary}, {self._dialect}") if self._tokenizer.chat_template else msg
        return None

    def _detokenize(self, msg: DetokenizeMsg) -> Message | None:
        request_id = (self._request_ids.pop if msg.finished else self._request_ids.get)(msg.uid, "")
        try:
            text = self._replies.advance(msg)
        except Exception as error:
            self._replies.discard(msg.uid)
            self._to_scheduler([AbortMsg(msg.uid)])
            return failure(msg.uid, request_id, error)
        if text and text.finish_reason and not msg.finished:  # a stop string
            self._to_scheduler([AbortMsg(msg.uid)])
        return text

    async def _answer(self, msg: TokenizeMsg | ConvertMsg) -> None:
        try:
            on_thread = partial(asyncio.get_running_loop().run_in_executor, self._slow_lane if _is_slow(msg) else None)
            if isinstance(msg, TokenizeMsg):
                self._submit(await on_thread(prepare, msg, self._encoder, self._replies.vocabulary))
            else:
                self._to_server([await on_thread(self._encoder.convert, msg)])
        except asyncio.CancelledError:
            raise
        except BaseException as error:  # a panic in a Rust library is no Exception
            self._to_server([failure(msg.uid, msg.request_id, error)])
        finally:
            self._encoding.pop(msg.uid, None)

    def _submit(self, choices: list[tuple[GenerateMsg, Reply]]) -> None:
        for request, reply in choices:
            self._replies.open(request.uid, reply)
            self._request_ids[request.uid] = request.request_id
        self._to_scheduler([request for request, _ in choices])
        first, held_bytes = choices[0][0], sum(request.held_bytes for request, _ in choices)
        self._to_server([AcceptedMsg(first.uid, len(first.prompt_ids), held_bytes)])


def _is_slow(msg: TokenizeMsg | ConvertMsg) -> bool:
    has_grammar = isinstance(msg, TokenizeMsg) and (
        msg.constraint is not None or any(isinstance(prompt, Chat) and prompt.needs_grammar for prompt in msg.prompts)
    )
    return has_grammar or len(msgspec.msgpack.encode(msg)) > PIECE
