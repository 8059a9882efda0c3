"""The headers of Harmony, gpt-oss's conversation format, which its reasoning and its tool calls share.

A reply is a series of messages, each `<|start|>assistant HEADER <|message|> BODY`, with `<|end|>` between them. The
prompt has the first `<|start|>assistant`, and the last message ends in a stop token. A header names a channel, and a
call's also has a recipient, before or after that:

    <|channel|>analysis
    <|channel|>commentary to=functions.weather <|constrain|>json
     to=functions.weather<|channel|>commentary json
"""

import re
from typing import NamedTuple

START = "<|start|>"
CHANNEL = "<|channel|>"
CONSTRAIN = "<|constrain|>"
MESSAGE = "<|message|>"
END = "<|end|>"
ASSISTANT_START = f"{START}assistant"

_CHANNEL_NAME = re.compile(rf"{re.escape(CHANNEL)}\s*(\w+)")
_RECIPIENT = re.compile(r"\bto=([^\s<]+)")


class Header(NamedTuple):
    channel: str  # "analysis", "commentary" or "final"; empty if the header has none
    recipient: str  # such as "functions.weather"; empty unless the message is a call


def parse_header(text: str) -> Header:
    """The model sometimes starts a header over, or addresses itself, so the last channel and other recipient count."""
    channels = _CHANNEL_NAME.findall(text)
    recipients = [recipient for recipient in _RECIPIENT.findall(text) if recipient != "assistant"]
    return Header(channels[-1] if channels else "", recipients[-1] if recipients else "")


def call_header(recipient: str) -> str:
    """The start of a call's header, in the one spelling that the tool-call parser looks for."""
    return f"{CHANNEL}commentary to={recipient}"
