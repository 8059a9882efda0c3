"""From a matrix's codes and scales to its weights, in registers. One template serves every format, by its `Layout`.

Small floats are widened by moving their bits, since Ampere has no types for them.

Triton computes a matmul's weights in the tensor cores' own register layout only if they come from nothing but loads and
constants. A `tl.arange` or a broadcast scalar among their operands sends them through shared memory, behind barriers.
"""

import triton
import triton.language as tl

from freetoken.kernels.cuda.assembly import IQ4_TABLE_WORDS, unpacking_ptx

_IQ4_LOW_HALF = tl.constexpr(IQ4_TABLE_WORDS[1] << 32 | IQ4_TABLE_WORDS[0])
_IQ4_HIGH_HALF = tl.constexpr(IQ4_TABLE_WORDS[3] << 32 | IQ4_TABLE_WORDS[2])


@triton.jit
def _widen_e4m3(codes: tl.tensor) -> tl.tensor:
    """Only the low byte counts."""
    return ((codes & 0x80) << 8 | (codes & 0x7F) << 7).to(tl.int16).to(tl.float16, bitcast=True) * 256.0


@triton.jit
def _code_values(codes: tl.tensor, LAYOUT: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    """Less the layout's shared zero point. They are exact in any dtype."""
    if LAYOUT.codes == "integer":
        values = codes - LAYOUT.zero_point
    elif LAYOUT.codes == "iq4":
        table = tl.where(codes < 8, tl.full([], _IQ4_LOW_HALF, tl.uint64), tl.full([], _IQ4_HIGH_HALF, tl.uint64))
        values = (table >> (8 * (codes & 7)).to(tl.uint64) & 0xFF).to(tl.int16) - 128
    elif LAYOUT.codes == "e2m1":
        values = ((codes & 8) << 12 | (codes & 7) << 9).to(tl.int16).to(tl.float16, bitcast=True) * 16384.0
    else:
        values = _widen_e4m3(codes)
    return values.to(DTYPE)


@triton.jit
def _extract_codes(
    low_words: tl.tensor, high_words: tl.tensor, low_shift: tl.tensor, high_shift: tl.tensor, LAYOUT: tl.constexpr
) -> tl.tensor:
    codes = (low_words >> low_shift) & ((1 << LAYOUT.low_bits) - 1)
    if LAYOUT.high_bits > 0:
        codes |= ((high_words >> high_shift) & ((1 << LAYOUT.high_bits) - 1)) << LAYOUT.low_bits
    return codes


@triton.jit
def _select(condition: tl.tensor, if_true: tl.tensor, if_false: tl.tensor) -> tl.tensor:
    """`tl.where`, which would broadcast a scalar condition."""
    if len(condition.shape) > 0:
        selected = tl.where(condition, if_true, if_false)
    elif condition:
        selected = if_true
    else:
        selected = if_false
    return selected


@triton.jit
def _first_word(padded_k: tl.tensor, PART: tl.constexpr) -> tl.tensor:
    PREVIOUS: tl.constexpr = PART.previous
    if PREVIOUS is None:
        first_word = 0
    else:
        first_word = _first_word(padded_k, PREVIOUS) + tl.cdiv(padded_k, PREVIOUS.inputs_per_word)
    return first_word


@triton.jit
def _load_part(
    scale_ptrs: tl.tensor,
    padded_n: tl.tensor,
    padded_k: tl.tensor,
    k_block: tl.tensor,
    index: tl.tensor,
    PART: tl.constexpr,
    BLOCK_K: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    """The scale or offset of input `index` of a K block.

    `k_block` and `index` are kept apart, so that the compiler sees which of a block's steps load the same word.
    """
    INPUTS_PER_WORD: tl.constexpr = PART.inputs_per_word
    if INPUTS_PER_WORD <= BLOCK_K:
        word = k_block * (BLOCK_K // INPUTS_PER_WORD) + index // INPUTS_PER_WORD
    else:
        word = k_block // (INPUTS_PER_WORD // BLOCK_K)
    bits = tl.load(scale_ptrs + (_first_word(padded_k, PART) + word) * padded_n)
    for doubling in tl.static_range(2):  # skip the fields of earlier K blocks; a word has at most four
        if (PART.run_length << doubling) >= BLOCK_K and (PART.run_length << doubling) < INPUTS_PER_WORD:
            is_in_upper_half = (k_block * BLOCK_K & (PART.run_length << doubling)) != 0
            bits = _select(is_in_upper_half, bits >> (PART.bits << doubling), bits)
    bits >>= index % INPUTS_PER_WORD // PART.run_length * PART.bits

    if PART.encoding == "float32":
        values = bits.to(tl.float32, bitcast=True)
    elif PART.encoding == "float16":
        values = bits.to(tl.int16).to(tl.float16, bitcast=True)
    elif PART.encoding == "e4m3":
        values = _widen_e4m3(bits)
    elif PART.encoding == "int8":
        values = (bits << 24) >> 24
    elif PART.encoding == "uint8":
        values = bits & 0xFF
    else:
        if PART.encoding == "e8m0":  # the exponent of a bfloat16, except that 0 stands for 2**-127
            bits = tl.maximum((bits & 0xFF) << 7, 0x40)
        if DTYPE.is_bf16():
            values = bits.to(tl.int16).to(tl.bfloat16, bitcast=True)
        else:
            values = (bits << 16).to(tl.float32, bitcast=True)
    return values.to(DTYPE)


@triton.jit
def _load_scale_and_offset(
    scale_ptrs: tl.tensor,  # into `Matrix.scales`, each at an output's first word
    padded_n: tl.tensor,
    K: tl.tensor,
    k_block: tl.tensor,
    index: tl.tensor,
    LAYOUT: tl.constexpr,
    DTYPE: tl.constexpr,
    EXACT_DIVISION: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Of input `index` of a K block, with both levels multiplied out. Without offsets, the second means nothing."""
    # Triton 3.6 passes an object to a function only under the name of a constant.
    SCALES: tl.constexpr = LAYOUT.scales
    OFFSETS: tl.constexpr = LAYOUT.offsets
    GROUP_SCALES: tl.constexpr = LAYOUT.group_scales
    GROUP_OFFSETS: tl.constexpr = LAYOUT.group_offsets
    BLOCK_K: tl.constexpr = LAYOUT.block_k
    padded_k = tl.cdiv(K, BLOCK_K) * BLOCK_K
    scale = _load_part(scale_ptrs, padded_n, padded_k, k_block, index, SCALES, BLOCK_K, DTYPE)
    if LAYOUT.group_scales is not None:
        group_scale = _load_part(scale_ptrs, padded_n, padded_k, k_block, index, GROUP_SCALES, BLOCK_K, DTYPE)
        if not LAYOUT.scale_divides:
            scale = group_scale * scale
        elif EXACT_DIVISION:
            scale = tl.div_rn(group_scale, scale)
        else:
            scale = group_scale * (1.0 / scale)
    offset = scale
    if LAYOUT.offsets is not None:
        offset = _load_part(scale_ptrs, padded_n, padded_k, k_block, index, OFFSETS, BLOCK_K, DTYPE)
    if LAYOUT.group_offsets is not None:
        offset *= _load_part(scale_ptrs, padded_n, padded_k, k_block, index, GROUP_OFFSETS, BLOCK_K, DTYPE)
    return scale, offset


@triton.jit
def _apply_scale(values: tl.tensor, scale: tl.tensor, offset: tl.tensor, LAYOUT: tl.constexpr) -> tl.tensor:
    """Where an offset is added, the product is exact in float32, so it does not matter whether the two are fused."""
    if LAYOUT.offsets is None:
        weights = values * scale
    elif LAYOUT.has_zero_points:
        weights = (values - offset) * scale
    else:
        weights = values * scale + offset
    return weights


@triton.jit
def _load_step_values(
    codes_ptr: tl.tensor,
    offs_n: tl.tensor,
    padded_n: tl.tensor,
    K: tl.tensor,
    k_block: tl.tensor,
    STEP: tl.constexpr,
    LAYOUT: tl.constexpr,
    DTYPE: tl.constexpr,
    USE_ASSEMBLY: tl.constexpr,
) -> tl.tensor:
    """The values of a step's codes. The compiler merges the loads that a block's steps have in common."""
    FIRST_INPUT: tl.constexpr = STEP * LAYOUT.step_size
    SHIFT: tl.constexpr = FIRST_INPUT // LAYOUT.low_width * LAYOUT.low_bits
    HIGH_SHIFT: tl.constexpr = FIRST_INPUT * 16 // LAYOUT.block_k
    WIDTH: tl.constexpr = LAYOUT.low_width + LAYOUT.high_width
    columns = tl.arange(0, LAYOUT.step_size)[None, :]
    k_block_start = (k_block * padded_n).to(tl.int64) * WIDTH
    low_ptrs = codes_ptr + (offs_n[:, None] * LAYOUT.low_width + columns)
    low_words = tl.load(low_ptrs + (k_block_start + FIRST_INPUT % LAYOUT.low_width))
    high_words = low_words
    if LAYOUT.high_bits > 0:
        high_ptrs = codes_ptr + (offs_n[:, None] * LAYOUT.high_width + columns % LAYOUT.high_width)
        high_words = tl.load(high_ptrs + (k_block_start + padded_n * LAYOUT.low_width))
    if LAYOUT.repeats_high_words:
        high_words >>= tl.load(codes_ptr + (tl.cdiv(K, LAYOUT.block_k) * padded_n).to(tl.int64) * WIDTH + columns)

    if USE_ASSEMBLY:
        PAIR_DTYPE: tl.constexpr = tl.bfloat16 if DTYPE.is_bf16() else tl.float16  # float16 is quicker to widen
        PTX: tl.constexpr = unpacking_ptx(LAYOUT, SHIFT, HIGH_SHIFT, DTYPE.is_bf16())
        words = [low_words, high_words]
        values = tl.inline_asm_elementwise(PTX, "=r,r,r", words, dtype=PAIR_DTYPE.value, is_pure=True, pack=2).to(DTYPE)
    else:
        values = _code_values(_extract_codes(low_words, high_words, SHIFT, HIGH_SHIFT, LAYOUT), LAYOUT, DTYPE)
    return values


@triton.jit
def load_step_weights(
    codes_ptr: tl.tensor,  # Matrix.weights
    scales_ptr: tl.tensor,  # Matrix.scales
    offs_n: tl.tensor,  # [BLOCK_N]
    padded_n: tl.tensor,
    K: tl.tensor,
    k_block: tl.tensor,
    STEP: tl.constexpr,
    LAYOUT: tl.constexpr,
    DTYPE: tl.constexpr,
    USE_ASSEMBLY: tl.constexpr,
) -> tl.tensor:
    """`[BLOCK_N, step_size]`: the weights of one step of a K block, each rounded once to `DTYPE`.

    A scale that divides is inverted first, which may change the last bits of the float32 that is rounded.
    """
    SCALE_DTYPE: tl.constexpr = tl.float32 if LAYOUT.scales_in_float32 else DTYPE
    FIRST_INPUT: tl.constexpr = STEP * LAYOUT.step_size
    scale_ptrs = scales_ptr + offs_n[:, None]
    scale, offset = _load_scale_and_offset(scale_ptrs, padded_n, K, k_block, FIRST_INPUT, LAYOUT, SCALE_DTYPE, False)
    values = _load_step_values(codes_ptr, offs_n, padded_n, K, k_block, STEP, LAYOUT, SCALE_DTYPE, USE_ASSEMBLY)
    return _apply_scale(values, scale, offset, LAYOUT).to(DTYPE)


@triton.jit
def load_output_weights(
    weights_ptr: tl.tensor,  # Matrix.weights
    scales_ptr: tl.tensor,  # Matrix.scales
    output: tl.tensor,  # a scalar
    offs_k: tl.tensor,  # each below K
    padded_n: tl.tensor,
    K: tl.tensor,
    LAYOUT: tl.constexpr,
) -> tl.tensor:
    """One output's weights in the stored columns `offs_k`: the float32 values of `Quantized.dequantize`."""
    if LAYOUT is None:
        weights = tl.load(weights_ptr + output.to(tl.int64) * K + offs_k).to(tl.float32)
    else:
        k_block = offs_k // LAYOUT.block_k
        index = offs_k % LAYOUT.block_k
        low_plane_ptrs = weights_ptr + k_block.to(tl.int64) * padded_n * (LAYOUT.low_width + LAYOUT.high_width)
        low_words = tl.load(low_plane_ptrs + output * LAYOUT.low_width + index % LAYOUT.low_width)
        low_shift = index // LAYOUT.low_width * LAYOUT.low_bits
        high_words, high_shift = low_words, low_shift
        if LAYOUT.high_bits > 0:
            high_plane_ptrs = low_plane_ptrs + padded_n * LAYOUT.low_width
            high_words = tl.load(high_plane_ptrs + output * LAYOUT.high_width + index % LAYOUT.high_width)
            high_shift = index // LAYOUT.high_width * LAYOUT.high_bits
        values = _code_values(_extract_codes(low_words, high_words, low_shift, high_shift, LAYOUT), LAYOUT, tl.float32)
        scale, offset = _load_scale_and_offset(
            scales_ptr + output, padded_n, K, k_block, index, LAYOUT, tl.float32, True
        )
        weights = _apply_scale(values, scale, offset, LAYOUT)
    return weights
