"""All of a row's logits processors in one kernel, and the SynthID watermark in another. A program has one row."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from freetoken.kernels import step
from freetoken.kernels.cuda.request_table import COUNT_UNIT, NUM_ROW_COLUMNS, load_row, param_column, row_column
from freetoken.kernels.cuda.scores import (
    BLOCK_SIZE,
    NEG_INF,
    NUM_WARPS,
    load_inv_temperature,
    load_scores,
    log_softmax_terms,
    truncation_threshold,
)
from freetoken.kernels.interface import LOWEST_FINITE_LOGIT, SYNTHID_MULTIPLIER
from freetoken.kernels.step import DeviceWatermark, RequestTable

_LOWEST_FINITE_LOGIT = tl.constexpr(LOWEST_FINITE_LOGIT)
_SYNTHID_MULTIPLIER = tl.constexpr(SYNTHID_MULTIPLIER)
_IN_PROMPT = tl.constexpr(step.IN_PROMPT)
_IS_STOP_TOKEN = tl.constexpr(step.IS_STOP_TOKEN)

_LOGITS_ROW = row_column("logits_row")
_UNCONDITIONAL_ROW = row_column("unconditional_row")
_MASK_ROW = row_column("mask_row")

_NUM_PROMPT_TOKENS = param_column("num_prompt_tokens")
_GUIDANCE_SCALE = param_column("guidance_scale")
_HAS_BIAS = param_column("has_bias")
_HAS_TOKEN_STATS = param_column("has_token_stats")
_REPETITION_PENALTY = param_column("repetition_penalty")
_PRESENCE_PENALTY = param_column("presence_penalty")
_FREQUENCY_PENALTY = param_column("frequency_penalty")
_MIN_TOKENS = param_column("min_tokens")


@triton.jit
def _penalize(
    logits: tl.tensor,  # [BLOCK_SIZE]
    token_ids: tl.tensor,  # [BLOCK_SIZE]
    token_stats: tl.tensor,  # [BLOCK_SIZE], which count no draft
    drafts_ptr: tl.tensor,
    num_drafts: tl.tensor,  # that precede the row
    output_index: tl.tensor,
    params_ptr: tl.tensor,
) -> tl.tensor:
    """The three penalties, and `min_tokens`."""
    counts = token_stats // COUNT_UNIT
    for index in range(num_drafts):
        counts += (token_ids == tl.load(drafts_ptr + index)).to(tl.int32)

    repetition = tl.load(params_ptr + _REPETITION_PENALTY).to(tl.float32)
    was_seen = (counts > 0) | ((token_stats & _IN_PROMPT) != 0)
    logits = tl.where(was_seen, tl.where(logits < 0, logits * repetition, logits / repetition), logits)
    presence = tl.load(params_ptr + _PRESENCE_PENALTY).to(tl.float32)
    frequency = tl.load(params_ptr + _FREQUENCY_PENALTY).to(tl.float32)
    logits = tl.where(counts > 0, logits - (presence + frequency * counts.to(tl.float32)), logits)

    is_too_short = output_index < tl.load(params_ptr + _MIN_TOKENS).to(tl.int32)
    is_banned = is_too_short & ((token_stats & _IS_STOP_TOKEN) != 0)
    return tl.where(is_banned, logits + NEG_INF, logits)  # a sum, so that NaN stays NaN


@triton.jit(do_not_specialize=["logits_ptr", "masks_ptr", "max_len", "vocab_size"])
def _process_logits_kernel(
    all_params_ptr: tl.tensor,  # these five are the RequestTable
    num_tokens_ptr: tl.tensor,
    token_ids_ptr: tl.tensor,
    token_stats_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    logits_ptr: tl.tensor,  # [any number of rows, vocab_size]
    masks_ptr: tl.tensor,  # [num_masks, ceil(vocab_size / 8)]
    out_ptr: tl.tensor,  # [num_rows, vocab_size]
    max_len: tl.tensor,
    vocab_size: tl.tensor,
) -> None:
    """Grid: (num_rows,). A row with no processor is copied bit for bit."""
    row = tl.program_id(0)
    slot, offset, params_ptr, output_index = load_row(rows_ptr, all_params_ptr, num_tokens_ptr, row)
    rows_ptr += row * NUM_ROW_COLUMNS
    unconditional_row = tl.load(rows_ptr + _UNCONDITIONAL_ROW).to(tl.int64)
    mask_row = tl.load(rows_ptr + _MASK_ROW).to(tl.int64)
    unconditional_ptr = logits_ptr + unconditional_row * vocab_size
    logits_ptr += tl.load(rows_ptr + _LOGITS_ROW).to(tl.int64) * vocab_size
    out_ptr += row.to(tl.int64) * vocab_size
    drafts_ptr = token_ids_ptr + slot * max_len + tl.load(num_tokens_ptr + slot)
    has_bias = tl.load(params_ptr + _HAS_BIAS) != 0
    has_token_stats = tl.load(params_ptr + _HAS_TOKEN_STATS) != 0

    guidance_scale = tl.load(params_ptr + _GUIDANCE_SCALE).to(tl.float32)
    row_max = tl.zeros([], tl.float32)
    log_row_sum = tl.zeros([], tl.float32)
    baseline_max = tl.zeros([], tl.float32)
    log_baseline_sum = tl.zeros([], tl.float32)
    if unconditional_row >= 0:
        row_max, log_row_sum = log_softmax_terms(logits_ptr, vocab_size)
        baseline_max, log_baseline_sum = log_softmax_terms(unconditional_ptr, vocab_size)

    for block_start in range(0, vocab_size, BLOCK_SIZE):
        token_ids = block_start + tl.arange(0, BLOCK_SIZE)
        in_vocab = token_ids < vocab_size
        logits = tl.load(logits_ptr + token_ids, mask=in_vocab, other=0.0)
        if unconditional_row >= 0:
            baseline = (
                tl.load(unconditional_ptr + token_ids, mask=in_vocab, other=0.0) - baseline_max - log_baseline_sum
            )
            logits = guidance_scale * (logits - row_max - log_row_sum - baseline) + baseline
        if has_bias:
            logits += tl.load(bias_ptr + slot * vocab_size + token_ids, mask=in_vocab, other=0.0)
        if has_token_stats:
            token_stats = tl.load(token_stats_ptr + slot * vocab_size + token_ids, mask=in_vocab, other=0)
            logits = _penalize(logits, token_ids, token_stats, drafts_ptr, offset, output_index, params_ptr)
        if mask_row >= 0:
            mask_bytes = tl.load(masks_ptr + mask_row * tl.cdiv(vocab_size, 8) + token_ids // 8, mask=in_vocab, other=0)
            is_allowed = ((mask_bytes.to(tl.int32) >> (token_ids % 8)) & 1) != 0
            # Raising -inf undoes earlier bans, so that `min_tokens` gives way when the grammar allows nothing but EOS.
            logits = tl.where(logits < _LOWEST_FINITE_LOGIT, _LOWEST_FINITE_LOGIT, logits)
            logits = tl.where(is_allowed | (logits != logits), logits, NEG_INF)
        tl.store(out_ptr + token_ids, logits, mask=in_vocab)


def process_logits(table: RequestTable, rows: Tensor, logits: Tensor, masks: Tensor) -> Tensor:
    vocab_size = logits.shape[1]
    out = torch.empty(len(rows), vocab_size, dtype=torch.float32, device=logits.device)
    _process_logits_kernel[(len(rows),)](
        table.params,
        table.num_tokens,
        table.token_ids,
        table.token_stats,
        table.bias,
        rows,
        logits,
        masks,
        out,
        table.token_ids.shape[1],
        vocab_size,
        num_warps=NUM_WARPS,
    )
    return out


@triton.jit
def _hash_step(hashes: tl.tensor, values: tl.tensor) -> tl.tensor:
    return (hashes + values.to(tl.int64)) * _SYNTHID_MULTIPLIER + 1  # wraps at 64 bits


@triton.jit
def _was_context_seen(
    output_ptr: tl.tensor, output_index: tl.tensor, oldest_index: tl.tensor, context_len: tl.tensor
) -> tl.tensor:
    """Whether an output token from `oldest_index` on had the same context. The output is padded with zeros."""
    was_seen = tl.zeros([BLOCK_SIZE], tl.int32)
    for block_start in range(oldest_index, output_index, BLOCK_SIZE):
        indices = block_start + tl.arange(0, BLOCK_SIZE)
        matches = indices < output_index
        for distance in range(1, context_len + 1):
            token = tl.load(output_ptr + output_index - distance, mask=output_index >= distance, other=0)
            matches &= tl.load(output_ptr + indices - distance, mask=matches & (indices >= distance), other=0) == token
        was_seen |= matches.to(tl.int32)
    return tl.max(was_seen) != 0


@triton.jit
def _g_values(
    context_hash: tl.tensor, token_ids: tl.tensor, key: tl.tensor, g_table_ptr: tl.tensor, table_size: tl.tensor
) -> tl.tensor:
    hashes = _hash_step(_hash_step(context_hash, token_ids), key)
    if (table_size & (table_size - 1)) == 0:  # the usual size, for which no 64-bit division is needed
        indices = hashes & (table_size - 1)
    else:
        indices = (hashes % table_size + table_size) % table_size  # Triton's remainder has the dividend's sign
    return tl.load(g_table_ptr + indices).to(tl.float32)


@triton.jit
def _tournament(
    row_ptr: tl.tensor,  # [vocab_size]: scores, which become log-probabilities
    vocab_size: tl.tensor,
    context_hash: tl.tensor,
    keys_ptr: tl.tensor,
    num_rounds: tl.tensor,
    g_table_ptr: tl.tensor,
    table_size: tl.tensor,
) -> None:
    """SynthID's tournament sampling in closed form. Each round does `probs *= 1 + g - sum(probs * g)`.

    Each barrier lets the next loop read what another thread wrote, or overwrite what another thread has read.
    """
    row_max, log_row_sum = log_softmax_terms(row_ptr, vocab_size)
    for block_start in range(0, vocab_size, BLOCK_SIZE):
        token_ids, scores = load_scores(row_ptr, vocab_size, block_start, 1.0)
        tl.store(row_ptr + token_ids, tl.exp(scores - row_max - log_row_sum), mask=token_ids < vocab_size)
    tl.debug_barrier()

    for round_index in range(num_rounds):
        key = tl.load(keys_ptr + round_index)
        lane_sum = tl.zeros([BLOCK_SIZE], tl.float32)
        for block_start in range(0, vocab_size, BLOCK_SIZE):
            token_ids = block_start + tl.arange(0, BLOCK_SIZE)
            probs = tl.load(row_ptr + token_ids, mask=token_ids < vocab_size, other=0.0)
            lane_sum += probs * _g_values(context_hash, token_ids, key, g_table_ptr, table_size)
        expected_g = tl.sum(lane_sum)
        for block_start in range(0, vocab_size, BLOCK_SIZE):
            token_ids = block_start + tl.arange(0, BLOCK_SIZE)
            probs = tl.load(row_ptr + token_ids, mask=token_ids < vocab_size, other=0.0)
            probs *= 1 + _g_values(context_hash, token_ids, key, g_table_ptr, table_size) - expected_g
            tl.store(row_ptr + token_ids, probs, mask=token_ids < vocab_size)
        tl.debug_barrier()

    for block_start in range(0, vocab_size, BLOCK_SIZE):
        token_ids = block_start + tl.arange(0, BLOCK_SIZE)
        probs = tl.load(row_ptr + token_ids, mask=token_ids < vocab_size, other=1.0)
        # Rounding can leave a probability just below zero.
        tl.store(row_ptr + token_ids, tl.log(tl.where(probs < 0, 0.0, probs)), mask=token_ids < vocab_size)


@triton.jit(
    do_not_specialize=[
        "logits_ptr",
        "max_len",
        "vocab_size",
        "num_rounds",
        "table_size",
        "context_len",
        "history_size",
        "first_marked",
    ]
)
def _watermark_kernel(
    all_params_ptr: tl.tensor,  # these three are of the RequestTable
    num_tokens_ptr: tl.tensor,
    token_ids_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    logits_ptr: tl.tensor,  # [num_rows, vocab_size], updated in place
    keys_ptr: tl.tensor,  # [num_rounds]
    g_table_ptr: tl.tensor,  # [table_size]
    max_len: tl.tensor,
    vocab_size: tl.tensor,
    num_rounds: tl.tensor,
    table_size: tl.tensor,
    context_len: tl.tensor,
    history_size: tl.tensor,
    first_marked: tl.tensor,
) -> None:
    """Grid: (num_rows,)."""
    row = tl.program_id(0)
    logits_ptr += row.to(tl.int64) * vocab_size
    slot, _, params_ptr, output_index = load_row(rows_ptr, all_params_ptr, num_tokens_ptr, row)

    inv_temperature = load_inv_temperature(params_ptr)
    threshold = truncation_threshold(logits_ptr, vocab_size, inv_temperature, params_ptr)
    for block_start in range(0, vocab_size, BLOCK_SIZE):
        token_ids, scores = load_scores(logits_ptr, vocab_size, block_start, inv_temperature)
        # NaN is not below any threshold, so it is kept, and the row stays invalid.
        tl.store(logits_ptr + token_ids, tl.where(scores < threshold, NEG_INF, scores), mask=token_ids < vocab_size)
    tl.debug_barrier()

    output_ptr = token_ids_ptr + slot * max_len + tl.load(params_ptr + _NUM_PROMPT_TOKENS).to(tl.int32)
    oldest_index = tl.maximum(first_marked, output_index - history_size)
    was_seen = _was_context_seen(output_ptr, output_index, oldest_index, context_len)
    if (output_index >= first_marked) & (was_seen == 0):
        context_hash = tl.full([], 1, tl.int64)
        for index in range(output_index - context_len, output_index):
            context_hash = _hash_step(context_hash, tl.load(output_ptr + index, mask=index >= 0, other=0))
        _tournament(logits_ptr, vocab_size, context_hash, keys_ptr, num_rounds, g_table_ptr, table_size)


def apply_watermark(table: RequestTable, rows: Tensor, logits: Tensor, watermark: DeviceWatermark) -> None:
    max_len = table.token_ids.shape[1]
    _watermark_kernel[(len(rows),)](
        table.params,
        table.num_tokens,
        table.token_ids,
        rows,
        logits,
        watermark.keys,
        watermark.g_table,
        max_len,
        logits.shape[1],
        len(watermark.keys),
        len(watermark.g_table),
        watermark.context_len,
        min(watermark.history_size, max_len),  # so that it fits in 32 bits
        watermark.first_marked,
        num_warps=NUM_WARPS,
    )
