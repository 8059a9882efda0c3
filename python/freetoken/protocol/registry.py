"""The generation APIs. To add one, subclass `GenerationRequest` in a new file and list the class here.

The server gives each entry its route, a /render route, an OpenAPI operation and its own error format.
"""

from freetoken.protocol.anthropic import MessagesRequest
from freetoken.protocol.base import GenerationRequest
from freetoken.protocol.chat import ChatCompletionRequest
from freetoken.protocol.completions import CompletionRequest
from freetoken.protocol.responses import ResponsesRequest

GENERATION_APIS: list[type[GenerationRequest]] = [
    ChatCompletionRequest,
    CompletionRequest,
    ResponsesRequest,
    MessagesRequest,
]
