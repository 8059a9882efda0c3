"""The Triton kernels of a forward pass, apart from attention."""

import re

import pytest
import torch
from torch.testing import assert_close

from freetoken.kernels.cuda.gpu import Gpu
from freetoken.kernels.cuda.mainloop import int4_unpacking_ptx
from freetoken.kernels.cuda.matmul import MAX_ROWS_FOR_PARALLEL_SPLITS, k_blocks_per_split
from freetoken.kernels.cuda.matrix import pack
from freetoken.kernels.cuda.tiles import select_tile_config, tile_configs
from freetoken.kernels.interface import EXPERT_ALIGN
from freetoken.kernels.reference import Quantized
from tests.support.device import DEVICE, DTYPES, each_dtype, int32_tensor, nans, randn
from tests.support.kernels import (
    POINTWISE,
    assert_experts_are_right,
    assert_pointwise_is_right,
    assert_routes_ties_and_nan,
)

pytestmark = pytest.mark.gpu
each_quantization = pytest.mark.parametrize("bits", [None, 8, 4])


def matmul(kernels, x, matrix):
    out = nans(len(x), matrix.num_outputs)
    kernels.matmul(x, matrix, out)
    return out


def dequantized(weights, bits):
    """The float32 values that a matrix packed with `bits` stands for."""
    return Quantized.of(weights, bits).weights() if bits else weights.float()


@each_dtype
@each_quantization
@pytest.mark.parametrize(("m", "n", "k"), [(1, 1, 1), (3, 133, 31), (17, 70, 1100), (130, 40, 200)])
def test_matmul_matches_float64(triton, dtype, bits, m, n, k):
    x = randn(m, k)
    weights = randn(n, k).to(dtype)
    expected = (x.to(dtype).double() @ dequantized(weights, bits).to(dtype).double().T).float()
    matrix = triton.pack(*weights.split(50), bits=bits)
    assert_close(matmul(triton, x, matrix), expected, atol=1e-3, rtol=0)

    residual = randn(m, n)
    out = residual.clone()
    triton.matmul(x, matrix, out, accumulate=True)
    assert_close(out, residual + expected, atol=1e-3, rtol=0)


@each_dtype
@each_quantization
def test_every_tile_gives_a_matmul_the_same_bits(triton, monkeypatch, dtype, bits):
    x = randn(9, 1100)
    matrix = triton.pack(randn(150, 1100).to(dtype), bits=bits)
    expected = matmul(triton, x, matrix)
    for config in tile_configs(matrix, triton.gpu):
        monkeypatch.setattr("freetoken.kernels.cuda.matmul.select_tile_config", lambda *args, config=config: config)
        assert torch.equal(matmul(triton, x, matrix), expected)


@each_dtype
@each_quantization
def test_matmul_is_batch_invariant_across_batch_sizes_and_parallel_or_looped_splits(triton, dtype, bits):
    x = randn(max(MAX_ROWS_FOR_PARALLEL_SPLITS.values()) + 1, 1100)
    residual = randn(len(x), 50)
    matrix = triton.pack(randn(50, 1100).to(dtype), bits=bits)
    if bits:
        assert k_blocks_per_split(matrix) < matrix.num_k_blocks, "the matrix must have several splits"

    def last_rows(num_rows):
        out = residual[-num_rows:].clone()
        triton.matmul(x[-num_rows:].clone(), matrix, out, accumulate=True)
        return out

    full_batch = last_rows(len(x))
    for num_rows in [1, *{config.block_m + 1 for config in tile_configs(matrix, triton.gpu)}]:
        assert torch.equal(last_rows(num_rows), full_batch[-num_rows:])


@pytest.mark.parametrize(
    ("n", "k", "int4_splits"), [(6144, 4096, 8), (4096, 4096, 8), (28672, 4096, 1), (4096, 14336, 4)]
)
def test_an_8b_llama_on_an_h100_gets_the_tiles_and_splits_that_were_measured(n, k, int4_splits):
    h100 = Gpu(num_sms=132, shared_memory_bytes=227 * 1024, use_assembly=True)
    weights = torch.empty(n, k, dtype=torch.bfloat16, device="meta")
    unquantized, int4 = (pack((weights,), bits, weights.device) for bits in (0, 4))
    assert select_tile_config(1, 1, unquantized, h100)[:5] == (16, 64, 128, 4, 5)
    assert select_tile_config(1024, 1, unquantized, h100)[:5] == (128, 256, 64, 8, 4)
    assert select_tile_config(1, int4_splits, int4, h100)[:5] == (8, 64, 128, 2, 4)
    assert int4.num_k_blocks == int4_splits * k_blocks_per_split(int4)


def emulate_ptx(ptx, words):
    """Run the few instructions that unpacking uses, on pairs of int16 `words`. Returns `$0` as pairs of floats."""
    registers = {"$1": words.view(torch.int32).long() & 0xFFFFFFFF}
    for opcode, operands in re.findall(r"^ *(\w[\w.]*) (.*);$", ptx, re.MULTILINE):
        target, *sources = operands.split(", ")
        a, *rest = (registers[each] if each in registers else torch.tensor([int(each, 0)]) for each in sources)
        if opcode == "mov.b32":
            registers[target] = a
        elif opcode == "shr.u32":
            registers[target] = a >> rest[0]
        elif opcode == "lop3.b32":
            b, c, table = rest
            bits = [table >> 4 * (a >> i & 1) + 2 * (b >> i & 1) + (c >> i & 1) & 1 for i in range(32)]
            registers[target] = sum(bit << i for i, bit in enumerate(bits))
        else:
            dtype = {"fma.rn.bf16x2": torch.bfloat16, "fma.rn.f16x2": torch.float16}[opcode]
            a, b, c = (each.int().view(dtype).double().view(-1, 2) for each in (a, *rest))
            registers[target] = (a * b + c).to(dtype).flatten()
    return registers["$0"]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("group", range(4))
def test_the_unpacking_assembly_gives_the_code_of_every_word(dtype, group):
    """The interpreter cannot run assembly. Each word is tried in both halves of a register."""
    every_word = torch.arange(-(2**15), 2**15).short()
    words = torch.stack([every_word, every_word[torch.randperm(2**16)]], dim=1).flatten()
    codes = emulate_ptx(int4_unpacking_ptx(group, dtype == torch.bfloat16), words)
    assert codes.dtype == dtype
    assert torch.equal(codes, ((words >> 4 * group & 15) - 8).to(dtype))


def test_a_nan_row_of_a_matmul_affects_no_other_row(triton):
    x = randn(3, 70)
    matrix = triton.pack(randn(20, 70).half())
    expected = matmul(triton, x, matrix)
    x[1] = torch.nan
    out = matmul(triton, x, matrix)
    assert out[1].isnan().all()
    assert torch.equal(out[[0, 2]], expected[[0, 2]])


@each_quantization
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_embed_returns_the_packed_rows(triton, dtype, bits):
    table = randn(130, 2100).to(dtype)
    token_ids = int32_tensor([129, 0, 7, 7])
    out = nans(4, 2100)
    triton.embed(token_ids, triton.pack(table, bits=bits), out)
    assert torch.equal(out, dequantized(table, bits)[token_ids])


def test_refine_top_logits_makes_the_highest_logits_exact(triton):
    x = randn(2, 100)
    weights = randn(60, 100).half()
    approximate = matmul(triton, x, triton.pack(weights, bits=4))
    exact = x @ weights.float().T
    top_ids = approximate.topk(5).indices
    expected = approximate.scatter(1, top_ids, exact.gather(1, top_ids))
    assert not torch.allclose(expected, approximate, atol=1e-2)

    out = approximate.clone()
    triton.refine_top_logits(x, triton.pack(weights), 5, out)
    assert_close(out, expected, atol=1e-4, rtol=0)

    out[0, 7] = torch.nan
    triton.refine_top_logits(x, triton.pack(weights), 5, out)
    assert out.isnan().nonzero().tolist() == [[0, 7]]


@pytest.mark.parametrize(
    ("bits", "k", "highest_ids"),
    [(None, 4200, [5, 999, 700]), (8, 200, [3, 131, 259, 387, 4]), (4, 200, range(7, 1000, 128))],
    ids=["spread out", "several in one bucket", "all in one bucket"],
)
def test_refine_top_logits_finds_the_highest_logits_of_a_large_vocabulary(triton, bits, k, highest_ids):
    count = 5
    x = randn(3, k)
    weights = randn(1000, k).half()
    exact = x @ dequantized(weights, bits).T
    approximate = randn(3, 1000)
    approximate[0, list(highest_ids)] += 10
    approximate[1] = 0.5  # nothing but ties
    approximate[2, :900] = torch.nan

    out = approximate.clone()
    triton.refine_top_logits(x, triton.pack(weights, bits=bits), count, out)
    assert torch.equal(out.isnan(), approximate.isnan())
    is_refined = (out != approximate) & ~out.isnan()
    assert_close(out[is_refined], exact[is_refined], atol=1e-3, rtol=0)
    assert is_refined[0, approximate[0].topk(count).indices].all()
    assert is_refined[2, 900 + approximate[2, 900:].topk(count).indices].all()
    assert all(count <= num_refined <= count**2 for num_refined in is_refined.sum(1).tolist())


@pytest.mark.parametrize("width", [1, 72, 1500])
@pytest.mark.parametrize("kernel", POINTWISE)
def test_norms_and_activations_match_the_reference_and_are_batch_invariant(triton, reference, kernel, width):
    assert_pointwise_is_right(triton, reference, kernel, 3, width)


@pytest.mark.parametrize(
    ("dtype", "bits", "num_rows", "num_experts", "top_k", "renormalize"),
    [(torch.float32, None, 3, 9, 4, False), (torch.float16, 4, 2, 1, 1, True), (DTYPES[-1], None, 70, 5, 2, True)],
    ids=str,
)
def test_moe_matches_the_reference_and_is_batch_invariant(
    triton, reference, dtype, bits, num_rows, num_experts, top_k, renormalize
):
    assert_experts_are_right(triton, reference, dtype, bits, num_rows, num_experts, top_k, renormalize)


@each_quantization
def test_an_expert_gives_the_same_bits_with_and_without_grouping(triton, bits):
    """Two rows among 16 experts are not grouped, and six are."""
    x = randn(6, 300)
    matrix = triton.pack(randn(16 * EXPERT_ALIGN, 300).to(DTYPES[-1]), bits=bits)
    topk_ids = int32_tensor([15, 3, 3, 0, 3, 15, 0, 3, 15, 0, 3, 15]).view(6, 2)
    ungrouped, grouped = nans(4, 70), nans(12, 70)
    triton.moe_matmul(x[:2], matrix, topk_ids[:2], ungrouped)
    triton.moe_matmul(x, matrix, topk_ids, grouped)
    assert torch.equal(ungrouped, grouped[:4])


def test_rows_with_ties_or_nan_are_routed_to_distinct_experts(triton):
    assert_routes_ties_and_nan(triton)


@pytest.mark.parametrize("bad_value", [torch.nan, torch.inf])
@pytest.mark.parametrize("renormalize", [False, True])
def test_one_bad_router_logit_makes_its_own_rows_expert_weights_nan(triton, bad_value, renormalize):
    router_logits = randn(2, 5)
    router_logits[0, 3] = bad_value
    topk_ids = torch.zeros(2, 2, dtype=torch.int32, device=DEVICE)
    topk_weights = torch.zeros(2, 2, device=DEVICE)
    triton.topk_softmax(router_logits, renormalize, topk_ids, topk_weights)
    assert topk_weights[0].isnan().all()
    assert topk_weights[1].isfinite().all()


def test_graph_sizes_are_few_and_hold_little_padding(triton):
    sizes = {num_rows: triton.padded_num_rows(num_rows) for num_rows in range(1, 1025)}
    assert sorted(set(sizes.values()))[:7] == [1, 2, 4, 8, 16, 24, 32]
    assert len(set(sizes.values())) == 27
    for num_rows, size in sizes.items():
        assert 0 <= size - num_rows < max(8, size / 5)
        assert sizes[size] == size


def test_each_replay_of_a_captured_step_reads_the_current_inputs(triton):
    """Without a GPU no graph is captured, and this checks only that `capture` returns a step that runs."""
    x = randn(2, 1024)
    out = randn(2, 1024)
    identity = triton.pack(torch.eye(1024))
    replay = triton.capture(lambda: triton.matmul(x, identity, out, accumulate=True))
    out.zero_()
    for value in (1, 10):
        x.fill_(value)
        replay()
    assert out.eq(11).all()
