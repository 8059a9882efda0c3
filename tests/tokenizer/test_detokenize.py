import sys
import tracemalloc
from collections import defaultdict
from functools import cache
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers.convert_slow_tokenizer import bytes_to_unicode

from freetoken.message import DetokenizeMsg, Logprobs
from freetoken.tokenizer.detokenize import DetokenizeManager, IncrementalDetokenizer

FRAGMENTS = [
    "a",
    "b",
    "ab",
    " ",
    "  ",
    " a",
    "\n",
    "Hello",
    " world",
    ",",
    " .",
    "é",
    "世",
    "鬱",
    "👩‍👩‍👧",
    "🙂",
    "\ufffd",
]
texts = st.lists(st.sampled_from(FRAGMENTS) | st.text(max_size=3), max_size=15).map("".join)
shared_manager = cache(DetokenizeManager)  # every example finishes its requests


def encode(tokenizer, text):
    return tokenizer.encode(text, add_special_tokens=False)


def decode(tokenizer, ids):
    return tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)


def draw_chunks(data, items):
    """Cut a list at random places. Some chunks may be empty."""
    cuts = sorted(data.draw(st.lists(st.integers(0, len(items)), max_size=len(items) + 1)))
    return [items[start:end] for start, end in pairwise([0, *cuts, len(items)])]


def draw_messages(data, uid, ids):
    *steps, last = draw_chunks(data, ids)
    return [DetokenizeMsg(uid, step, False) for step in steps] + [DetokenizeMsg(uid, last, True, "length")]


def draw_interleaving(data, queues):
    """Merge the queues at random, keeping the order within each."""
    turns = data.draw(st.permutations([uid for uid, queue in enumerate(queues) for _ in queue]))
    iterators = [iter(queue) for queue in queues]
    return [next(iterators[uid]) for uid in turns]


def one_token_each(ids):
    return [DetokenizeMsg(0, [token], False) for token in ids]


def run_reply(manager, msgs):
    """Return the text, finish reason and token count of one reply."""
    outputs = [output for output in map(manager.process, msgs) if output is not None]
    assert not any(output.finish_reason for output in outputs[:-1])
    text = "".join(output.text for output in outputs)
    return text, outputs[-1].finish_reason, outputs[-1].usage.completion_tokens


def test_two_messages_for_one_uid_in_one_call_repeat_nothing(byte_level):
    hello, world, comma = encode(byte_level, "Hello world,")
    msgs = [DetokenizeMsg(1, [hello], False), DetokenizeMsg(1, [world, comma], True)]
    assert DetokenizeManager(byte_level).detokenize(msgs) == ["Hello", " world,"]


@settings(max_examples=200)
@given(data=st.data(), sources=st.lists(texts, min_size=1, max_size=3))
def test_any_splitting_and_interleaving_gives_a_one_shot_decode_and_the_true_count(tokenizer, data, sources):
    replies = [encode(tokenizer, text) for text in sources]
    msgs = draw_interleaving(data, [draw_messages(data, uid, ids) for uid, ids in enumerate(replies)])
    manager = shared_manager(tokenizer)
    joined = defaultdict(str)
    for call in draw_chunks(data, msgs):
        for msg, text in zip(call, manager.detokenize(call), strict=True):
            joined[msg.uid] += text
    assert joined == {uid: decode(tokenizer, ids) for uid, ids in enumerate(replies)}

    counts = {out.uid: out.usage.completion_tokens for out in map(manager.process, msgs) if out.usage}
    assert counts == {uid: len(ids) for uid, ids in enumerate(replies)}


@pytest.mark.parametrize("name", ["byte_level", "sentencepiece"])
def test_every_token_of_the_vocabulary_decodes_as_in_one_shot(request, name):
    tokenizer = request.getfixturevalue(name)
    manager = DetokenizeManager(tokenizer)
    ids = list(range(len(tokenizer)))
    assert manager.detokenize([DetokenizeMsg(0, ids, True)]) == [decode(tokenizer, ids)]
    each_alone = manager.detokenize([DetokenizeMsg(0, [token], True) for token in ids])
    assert each_alone == [decode(tokenizer, [token]) for token in ids]


@pytest.mark.parametrize("name", ["byte_level", "byte_fallback"])
@given(data=st.data(), parts=st.lists(st.binary(max_size=2) | texts.map(str.encode), max_size=6))
def test_invalid_bytes_come_out_as_python_replaces_them(request, name, data, parts):
    tokenizer = request.getfixturevalue(name)
    spelling = bytes_to_unicode() if name == "byte_level" else {byte: f"<0x{byte:02X}>" for byte in range(256)}
    id_of_byte = {byte: tokenizer.backend_tokenizer.token_to_id(piece) for byte, piece in spelling.items()}
    truncated_parts = [part[: data.draw(st.integers(0, 9))] for part in parts]
    # A vocabulary may lack some bytes. The leading letter keeps a decoder from dropping a first space.
    raw = bytes(byte for byte in b"a" + b"".join(truncated_parts) if id_of_byte[byte] is not None)
    result = run_reply(shared_manager(tokenizer), draw_messages(data, 0, [id_of_byte[byte] for byte in raw]))
    assert result == (raw.decode(errors="replace"), "length", len(raw))


@settings(max_examples=300)
@given(data=st.data(), source=texts, min_tokens=st.just(0) | st.integers(1, 6))
def test_stop_strings_act_as_if_tokens_came_one_at_a_time(tokenizer, data, source, min_tokens):
    manager = shared_manager(tokenizer)
    ids = encode(tokenizer, source)
    token_texts = manager.detokenize([*one_token_each(ids), DetokenizeMsg(0, [], True)])
    whole = decode(tokenizer, ids)
    assert "".join(token_texts) == whole

    # Stop strings are slices of the text. With an "X" added, one matches only in part.
    slices = st.tuples(st.integers(0, len(whole)), st.integers(1, 6), st.sampled_from(["", "", "X"]))
    stops = []
    for start, length, suffix in data.draw(st.lists(slices, max_size=3)):
        stop = whole[start : start + length] + suffix
        stops.append(stop or "Y")

    expected = (whole, "length", len(ids))
    num_protected_chars = len("".join(token_texts[:min_tokens]))
    for num_tokens in range(min_tokens + 1, len(ids) + 1):
        text = "".join(token_texts[:num_tokens])
        matches = [(start, stop) for start in range(len(text)) for stop in stops if text.startswith(stop, start)]
        starts = [start for start, stop in matches if start + len(stop) > num_protected_chars]
        if starts:
            expected = (text[: min(starts)], "stop", num_tokens)
            break
    msgs = draw_messages(data, 0, ids)
    manager.add_reply(0, IncrementalDetokenizer(manager.vocabulary, stop=stops, min_tokens=min_tokens))
    assert run_reply(manager, msgs) == expected


def test_text_is_held_only_while_it_could_be_a_stop_or_part_of_a_character(byte_level):
    manager = DetokenizeManager(byte_level)
    manager.add_reply(0, IncrementalDetokenizer(manager.vocabulary, stop=["b cX"]))
    assert manager.detokenize(one_token_each(encode(byte_level, " a b c d"))) == [" a", " ", "", "b c d"]
    for char in "鬱\ufffd":
        *earlier, last = manager.detokenize(one_token_each(encode(byte_level, char)))
        assert not any(earlier)
        assert last == char


def test_a_stop_token_is_counted_but_not_sent(byte_level):
    msg = DetokenizeMsg(0, encode(byte_level, " a b c"), True, "stop")
    assert run_reply(DetokenizeManager(byte_level), [msg]) == (" a b", "stop", 3)


def test_special_tokens_and_padding_ids_are_counted_but_give_no_text(tokenizer):
    ids = [tokenizer.eos_token_id, *encode(tokenizer, "a"), len(tokenizer) + 5]
    assert run_reply(DetokenizeManager(tokenizer), [DetokenizeMsg(0, ids, True, "length")]) == ("a", "length", len(ids))


def test_a_completion_keeps_its_leading_space(tokenizer):
    manager = DetokenizeManager(tokenizer)
    prompt = encode(tokenizer, "ab")
    manager.add_reply(0, IncrementalDetokenizer(manager.vocabulary, prompt, continues_prompt=True))
    assert manager.detokenize([DetokenizeMsg(0, encode(tokenizer, "ab a b")[len(prompt) :], True)]) == [" a b"]


def test_nothing_past_a_stop_string_is_counted(byte_level):
    manager = DetokenizeManager(byte_level)
    ids = encode(byte_level, " a b c d")
    manager.add_reply(0, IncrementalDetokenizer(manager.vocabulary, stop=[" b"]))
    out = manager.process(DetokenizeMsg(0, ids, False, logprobs=[Logprobs(-1.0, [])] * 4, drafted=3))
    assert [(entry.token_bytes, entry.offset) for entry in out.logprobs] == [(b" a", 0), (b" b", 2)]
    assert (out.usage.completion_tokens, out.usage.drafted, out.usage.accepted) == (2, 3, 1)
    assert manager.detokenize([DetokenizeMsg(0, ids, False), DetokenizeMsg(0, [], True, "abort")]) == ["", ""]
    assert manager.detokenize([DetokenizeMsg(0, ids, True)]) == [" a b c d"]  # the uid is free again


@pytest.mark.parametrize("text", [" a b", "\ufffd", "鬱"])
def test_work_per_token_does_not_grow_with_the_reply(tokenizer, text):
    """Work is measured in function calls and allocated bytes. Copying or decoding the whole reply would raise them."""
    manager = DetokenizeManager(tokenizer)
    msgs = one_token_each(encode(tokenizer, text))
    manager.add_reply(0, IncrementalDetokenizer(manager.vocabulary, stop=[text * 3 + "X"]))

    def work_after(repeats):
        manager.detokenize(msgs * repeats)
        calls = []
        tracemalloc.start()
        sys.setprofile(lambda *event: calls.append(None))
        manager.detokenize(msgs * 5)
        sys.setprofile(None)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return len(calls), peak

    early_calls, early_peak = work_after(300)
    late_calls, late_peak = work_after(20_000)
    assert late_calls <= early_calls
    assert late_peak < early_peak + 2000
