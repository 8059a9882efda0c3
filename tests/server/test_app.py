"""The app in this process, with a stand-in for the engine's processes."""

import asyncio

import httpx

from freetoken.message import AcceptedMsg, ConvertedMsg, ConvertMsg, Part, ReadyMsg, TextMsg, Usage
from freetoken.protocol.base import GenerationRequest, StreamEvent
from freetoken.protocol.registry import GENERATION_APIS
from freetoken.server.app import create_app
from freetoken.server.engine_client import EngineClient
from freetoken.server.metrics import Metrics
from freetoken.settings import ServerSettings


class PlainTextRequest(GenerationRequest):
    path = "/v1/plain"
    summary = "A minimal API"
    example = {"text": "Hi"}  # noqa: RUF012

    text: str

    def to_engine(self, defaults):
        return self.build_engine_request([self.text], defaults, max_tokens=1)

    def format_response(self, generation, outputs):
        return {"text": outputs[0].text}

    async def format_stream(self, generation):
        async for output in generation.outputs:
            yield StreamEvent(output.text, name="text")

    @classmethod
    def format_error(cls, error):
        return {"invalid": error.param}


def make_echo_engine():
    """An engine client whose every reply repeats the prompt."""

    def send(messages):
        (msg,) = messages
        if isinstance(msg, ConvertMsg):
            replies = [ConvertedMsg(msg.uid, [[1, 2]])]
        else:
            output = TextMsg(msg.uid, [Part("text", msg.prompts[0])], finish_reason="stop", usage=Usage())
            replies = [AcceptedMsg(msg.uid, 2), output]
        asyncio.get_running_loop().call_soon(engine.deliver, replies)

    engine = EngineClient(send, Metrics("model"), num_tokenizer_workers=1, max_open_requests=9, queue_timeout_s=60)
    engine.deliver([ReadyMsg(max_model_len=9, vocab_size=9, summary="")])
    return engine


def test_a_new_api_needs_only_its_class_and_a_registry_entry():
    async def scenario():
        app = create_app(make_echo_engine(), "model", ServerSettings(), loopback=True)
        async with httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://localhost") as client:
            full = await client.post("/v1/plain", json={"text": "Hi"})
            streamed = await client.post("/plain", json={"text": "Hi", "stream": True})
            rendered = await client.post("/v1/plain/render", json={"text": "Hi"})
            rejected = await client.post("/v1/plain", json={})
            document = await client.get("/openapi.json")
        assert full.json() == {"text": "Hi"}
        assert streamed.text == "event: text\ndata: Hi\n\n"
        assert rendered.json() == {"token_ids": [1, 2]}
        assert (rejected.status_code, rejected.json()) == (400, {"invalid": "text"})
        assert document.json()["paths"]["/v1/plain"]["post"]["summary"] == "A minimal API"

    GENERATION_APIS.append(PlainTextRequest)
    try:
        asyncio.run(scenario())
    finally:
        GENERATION_APIS.remove(PlainTextRequest)
