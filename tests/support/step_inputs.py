"""Inputs for the step kernels, which run on the test device for Triton and on the host for the reference."""

from dataclasses import dataclass, field

import numpy as np
import torch

from freetoken.kernels.step import COUNT_UNIT, IN_PROMPT, IS_STOP_TOKEN, RequestTable, SamplingRow, SlotParams

MAX_MODEL_LEN = 64


@dataclass
class Slot:
    """A request as the device knows it. `params` are fields of `SlotParams`."""

    params: dict = field(default_factory=dict)
    prompt: tuple = (0,)
    output: tuple = ()
    drafts: tuple = ()
    stop_ids: tuple = ()
    bias: dict = field(default_factory=dict)


def seeded(seed, **params):
    """A request that samples with noise."""
    return Slot({"has_noise": True, "seed_low": seed, "seed_high": 2**32 - 1 - seed, **params})


def upload(kernels, values, dtype=np.int32):
    return kernels.upload(np.array(values.numpy() if isinstance(values, torch.Tensor) else values, dtype))


def make_table(kernels, slots, vocab_size, max_model_len=MAX_MODEL_LEN):
    """Whatever no kernel should read holds a value that would show: -7 for a token, and NaN for a stale bias."""
    params = []
    token_ids = np.full((len(slots), max_model_len), -7)
    token_stats = np.zeros((len(slots), vocab_size), np.int32)
    bias = np.full((len(slots), vocab_size), np.nan)
    for index, slot in enumerate(slots):
        params.append(SlotParams(len(slot.prompt), has_bias=bool(slot.bias), **slot.params))
        tokens = [*slot.prompt, *slot.output, *slot.drafts]
        token_ids[index, : len(tokens)] = tokens
        np.add.at(token_stats[index], list(slot.output), COUNT_UNIT)
        token_stats[index, list(slot.prompt)] |= IN_PROMPT
        token_stats[index, list(slot.stop_ids)] |= IS_STOP_TOKEN
        if slot.bias:
            bias[index] = 0
            bias[index, list(slot.bias)] = list(slot.bias.values())
    return RequestTable(
        params=upload(kernels, params, np.float64),
        num_tokens=upload(kernels, [len(slot.prompt) + len(slot.output) for slot in slots]),
        token_ids=upload(kernels, token_ids),
        token_stats=upload(kernels, token_stats),
        bias=upload(kernels, bias, np.float32),
    )


def all_rows(slots):
    """Each slot's rows in turn: one for its last token and one for each draft. Row i reads row i of the logits."""
    pairs = [(index, offset) for index, slot in enumerate(slots) for offset in range(1 + len(slot.drafts))]
    return [SamplingRow(slot, offset, logits_row) for logits_row, (slot, offset) in enumerate(pairs)]


def sample(kernels, slots, logits, is_truncated=False):
    """A token for each of `all_rows(slots)`."""
    table = make_table(kernels, slots, logits.shape[1])
    rows = upload(kernels, all_rows(slots))
    return kernels.sample_rows(table, rows, upload(kernels, logits, np.float32), is_truncated).tolist()


def process(kernels, slots, logits, rows=None, allowed=None):
    """`allowed` is the grammar masks, as bool `[num_masks, vocab_size]`."""
    table = make_table(kernels, slots, logits.shape[1])
    masks = np.zeros((1, 1)) if allowed is None else np.packbits(allowed.numpy(), axis=1, bitorder="little")
    rows = upload(kernels, rows or all_rows(slots))
    device_logits = upload(kernels, logits, np.float32)
    return kernels.process_logits(table, rows, device_logits, upload(kernels, masks, np.uint8)).cpu()


def mark(kernels, slots, logits, watermark, max_model_len=MAX_MODEL_LEN):
    """The logits after `apply_watermark`, for a `Watermark`."""
    table = make_table(kernels, slots, logits.shape[1], max_model_len)
    scores = upload(kernels, logits, np.float32)
    kernels.apply_watermark(table, upload(kernels, all_rows(slots)), scores, watermark.to_device(scores.device))
    return scores.cpu()


def logprobs(kernels, logits, token_ids, num_top):
    """The logprobs and the best ids of each row of logits, whose chosen tokens are `token_ids`."""
    queries = upload(kernels, [(row, row) for row in range(len(logits))])
    device_logits = upload(kernels, logits, np.float32)
    values, top_ids = kernels.logprobs(device_logits, queries, upload(kernels, token_ids), num_top)
    return values.cpu(), top_ids.tolist()
