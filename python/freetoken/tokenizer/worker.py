"""What the tokenizer process does with each message."""

import asyncio
import logging
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeAlias

from freetoken.errors import RequestError
from freetoken.message import (
    AbortMsg,
    AcceptedMsg,
    Chat,
    DetokenizeMsg,
    ErrorMsg,
    Message,
    ReadyMsg,
    TokenizeMsg,
)
from freetoken.tokenizer.detokenize import DetokenizeManager
from freetoken.tokenizer.encode import Encoder

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

log = logging.getLogger(__name__)

Send: TypeAlias = Callable[[list[Message]], None]


class TokenizerWorker:
    """Lives on an event loop. Prompts are encoded on other threads, so that a long one stalls no stream."""

    _encoder: Encoder  # from the scheduler's ReadyMsg, which comes before any request

    def __init__(self, tokenizer: "PreTrainedTokenizerBase", to_server: Send, to_scheduler: Send) -> None:
        self._tokenizer = tokenizer
        self._to_server = to_server
        self._to_scheduler = to_scheduler
        self._replies = DetokenizeManager(tokenizer)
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
            case TokenizeMsg():
                self._encoding[msg.uid] = asyncio.create_task(self._submit(msg))
            case AbortMsg() if msg.uid in self._encoding:
                self._encoding.pop(msg.uid).cancel()
            case AbortMsg():
                self._to_scheduler([msg])
            case ErrorMsg():
                self._replies.discard(msg.uid)
                return msg
            case ReadyMsg():
                self._encoder = Encoder(self._tokenizer, msg.max_model_len, msg.vocab_size)
                return msg
        return None

    async def _submit(self, msg: TokenizeMsg) -> None:
        try:
            request = await asyncio.to_thread(self._encoder, msg)
        except Exception as error:
            if not isinstance(error, RequestError):
                log.exception("request %d failed while encoding", msg.uid)
            self._to_server([ErrorMsg.of(msg.uid, error)])
        else:
            self._replies.open(msg.uid, request.prompt_ids, msg.stop, continues=not isinstance(msg.prompt, Chat))
            self._to_scheduler([request])
            self._to_server([AcceptedMsg(msg.uid)])
        finally:
            self._encoding.pop(msg.uid, None)
