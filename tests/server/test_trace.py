"""What the server shows of its work: where tokens came from, and a prompt's ids."""

from collections import Counter

import pytest

CHAT = "/v1/chat/completions"
ASK = {"messages": [{"role": "user", "content": "Repeat twice: 🙂 The old ferry leaves at seven."}], "max_tokens": 24}


def test_a_trace_has_each_counted_token_with_its_drafter_and_changes_nothing(server):
    before, reply = server.metrics(), server.whole(CHAT, **ASK, speculation_trace=True)
    trace = reply["choices"][0].pop("speculation_trace")
    assert "".join(token["text"] for token in trace["tokens"]) == reply["choices"][0]["message"]["content"]
    assert len(trace["tokens"]) == reply["usage"]["completion_tokens"]
    assert trace["timings"] == reply["timings"]

    name, after = "freetoken_accepted_by_drafter_total", server.metrics()
    accepted = +Counter({key[1]: count - before.get(key, 0) for key, count in after.items() if key[0] == name})
    assert Counter(token["source"] for token in trace["tokens"] if token["source"] != "target") == accepted
    assert 0 < accepted.total() == reply["timings"]["draft_n_accepted"] < reply["timings"]["draft_n"]
    assert reply["choices"] == server.whole(CHAT, **ASK)["choices"]


def test_a_streams_figures_grow_and_a_stop_string_cuts_its_trace_too(server):
    chunks = server.chunks(prompt="1 2 3 4 5 6 1 2 3 4 5 6 1", stop=" 5", speculation_trace=True)
    traces = [chunk["choices"][0]["speculation_trace"] for chunk in chunks]
    tokens = [token for trace in traces for token in trace["tokens"]]
    assert "".join(token["text"] for token in tokens) == " 2 3 4 5"
    assert sum(token["source"] != "target" for token in tokens) == chunks[-1]["timings"]["draft_n_accepted"] > 0
    counts = [trace["timings"]["predicted_n"] for trace in traces]
    assert (counts[0], counts[-1], sorted(set(counts))) == (1, len(tokens), counts)


@pytest.mark.parametrize(
    ("path", "body"),
    [(CHAT, ASK), ("/v1/messages", ASK), ("/v1/responses", {"input": ASK["messages"], "stream": True})],
)
def test_render_gives_the_ids_of_the_prompt(server, path, body):
    assert server.whole(f"{path}/render", **body) == {"token_ids": server.whole("/tokenize", **ASK)["tokens"]}


def test_a_completion_renders_a_list_and_bad_input_is_refused_as_ever(server):
    rendered = server.whole("/v1/completions/render", prompt=["Hello world", [7, 8]])
    assert rendered == [{"token_ids": [19556, 905]}, {"token_ids": [7, 8]}]
    for bad in ("", [99999]):
        assert server.post("/v1/completions/render", prompt=bad).json()["error"]["param"] == "prompt"
