"""The C++ kernels for quantized weights, in every format."""

import pytest
import torch
from torch.testing import assert_close

from freetoken.kernels import _native
from freetoken.kernels import cpu as cpu_module
from freetoken.kernels.cpu import CpuKernels
from freetoken.kernels.interface import EXPERT_ALIGN, GELU, unfused_matmul_glu
from freetoken.kernels.lazy_matrix import LazyMatrix
from freetoken.kernels.quantize_reference import fake_quantize_activations
from freetoken.kernels.samples import random_matrix
from freetoken.kernels.weight_formats import INT4, INT8, MXFP4, Q4_K, Q6_K, fp8
from tests.support.kernels import assert_experts_are_right, int32, run_matmul
from tests.support.weights import each_format, quantized, valid_width

MAX_PANEL_WIDTH = 32
CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def sample(weight_format, num_outputs, min_inputs):
    return random_matrix(weight_format, num_outputs, valid_width(weight_format, min_inputs), torch.float32)


def edited(matrix, **parts):
    """With some of the parts of its `Quantized` replaced."""
    weights = matrix.read(CPU)._replace(**parts)
    return LazyMatrix(
        "", matrix.format, matrix.dtype, matrix.num_inputs, matrix.rows, lambda rows, _: weights.select_outputs(rows)
    )


def read_back(kernels, *parts, input_orders=None):
    out = torch.empty(sum(map(len, parts)), parts[0].num_inputs)
    kernels.embed(int32(range(len(out))), kernels.pack(*parts, input_orders=input_orders), out)
    return out


def exact_product(x, matrix):
    rounded_x = fake_quantize_activations(x, matrix.format)
    return (rounded_x.double() @ matrix.dense().double().T).float()


@each_format
def test_packing_loses_nothing(native, monkeypatch, weight_format):
    monkeypatch.setattr(cpu_module, "_WEIGHTS_PER_CHUNK", 3000)
    for num_outputs, min_inputs in [(1, 1), (33, 48), (70, 960)]:
        matrix = sample(weight_format, num_outputs, min_inputs)
        parts = [matrix[start : start + 7] for start in range(0, num_outputs, 7)]
        assert torch.equal(read_back(native, *parts), matrix.dense())


@each_format
@pytest.mark.parametrize("num_inputs", [960, 4096])
def test_packing_adds_nothing(native, weight_format, num_inputs):
    num_inputs = valid_width(weight_format, num_inputs)
    layout = (_native.Dtype.float32, cpu_module._native_format(weight_format), 64, num_inputs)
    stored_bytes = 64 * num_inputs * weight_format.bits_per_weight / 8
    growth = _native.Matrix.num_bytes(native._backend, *layout) / stored_bytes
    assert growth == pytest.approx(1, abs=0 if num_inputs % weight_format.block_size == 0 else 0.004)


def test_the_smallest_and_largest_small_floats_are_exact(native):
    every_e4m3 = torch.tensor([[code for code in range(256) if code & 0x7F != 0x7F] + [0, 0]], dtype=torch.uint8)
    extreme_exponents = torch.tensor([[0, 1, 127, 240] * 2], dtype=torch.uint8).view(torch.float8_e8m0fnu)
    for matrix in (
        edited(sample(fp8(256, torch.float32), 1, 256), codes=every_e4m3),
        edited(sample(MXFP4, 1, 256), scales=extreme_exponents),
    ):
        assert torch.equal(read_back(native, matrix), matrix.dense())
        columns = run_matmul(native, 127 * torch.eye(256), native.pack(matrix), 1)
        assert_close(columns.T / 127, matrix.dense(), atol=0, rtol=1e-6)


@each_format
def test_matmul_matches_float64(native, reference, weight_format):
    for num_rows, num_outputs, min_inputs in [(1, 1, 1), (3, 33, 48), (13, 100, 65), (110, 70, 960), (2, 5, 4700)]:
        matrix = sample(weight_format, num_outputs, min_inputs)
        x = torch.randn(num_rows, matrix.num_inputs)
        residual = torch.randn(num_rows, num_outputs + 5)
        expected = residual.clone()
        expected[:, 2:-3] += exact_product(x, matrix)
        for kernels in (native, reference):
            out = residual.clone()
            kernels.matmul(x, kernels.pack(matrix), out[:, 2:-3], accumulate=True)
            assert_close(out, expected, atol=3e-4, rtol=1e-6)


@each_format
def test_extreme_values_do_not_overflow_the_integer_accumulators(native, weight_format):
    x = torch.tensor([[1.0] * 256, [-1.0] * 256, [1.0, 1, -1, -1] * 64, [0.0] * 256])
    each_code = [code for code in range(2**weight_format.bits) if weight_format.codes != "e4m3" or code & 0x7F != 0x7F]
    codes = torch.tensor(each_code, dtype=torch.uint8)[:, None].expand(-1, 256)
    matrix = edited(sample(weight_format, len(codes), 256), codes=codes)
    assert_close(run_matmul(native, x, native.pack(matrix), len(codes)), exact_product(x, matrix), atol=1e-3, rtol=1e-5)


@each_format
def test_a_non_finite_activation_reaches_its_rows_outputs(native, weight_format):
    matrix = sample(weight_format, 9, 40)
    x = torch.randn(3, matrix.num_inputs)
    x[0, 35], x[1, 3] = torch.nan, torch.inf
    out = torch.zeros(3, 9)
    native.matmul(x, native.pack(matrix), out)
    assert out.isfinite().tolist() == [[False] * 9, [False] * 9, [True] * 9]


@each_format
def test_matmul_is_invariant_to_the_batch_and_the_thread_count(native, weight_format):
    weights = sample(weight_format, 70, 333)
    x = torch.randn(110, weights.num_inputs)
    matrix = native.pack(weights)
    row_by_row = torch.cat([run_matmul(native, row[None], matrix, 70) for row in x])
    for num_rows in [*range(2, 28), 97, 110]:
        assert torch.equal(run_matmul(native, x[-num_rows:], matrix, 70), row_by_row[-num_rows:])
    for num_threads in (1, 3, 7):
        other = CpuKernels(num_threads, native.name.removeprefix("cpu-"))
        assert torch.equal(run_matmul(other, x, other.pack(weights), 70), row_by_row)


@pytest.mark.parametrize("weight_format", [None, Q4_K], ids=str)
@pytest.mark.parametrize("size", [96, 100])
def test_the_fused_activation_has_the_bits_of_its_two_kernels(native, weight_format, size):
    matrix = native.pack(sample(weight_format, 2 * size, 256))
    for num_rows in (1, 3, 7, 110):
        x = torch.randn(num_rows, 256) / 16
        fused, unfused = torch.full((2, num_rows, size), torch.nan)
        native.matmul_glu(x, matrix, torch.zeros(num_rows, 2 * size), fused, GELU)
        unfused_matmul_glu(native, x, matrix, torch.zeros(num_rows, 2 * size), unfused, GELU)
        assert torch.equal(fused, unfused)


@each_format
def test_experts_are_right(native, reference, weight_format):
    assert_experts_are_right(native, reference, torch.float32, weight_format, 19, 5, 2, renormalize=True)


@pytest.mark.parametrize("weight_format", [None, Q4_K], ids=str)
def test_columns_that_are_stored_out_of_order_meet_their_own_inputs(kernels, weight_format):
    stacked = sample(weight_format, 2 * EXPERT_ALIGN, 256)
    orders = torch.stack([torch.randperm(256), torch.randperm(256)]).int()
    x = torch.randn(9, 256)
    experts = [stacked[:50], stacked[EXPERT_ALIGN : EXPERT_ALIGN + 50]]
    expected = [
        run_matmul(kernels, x[:, order].contiguous(), kernels.pack(expert), 50)
        for order, expert in zip(orders, experts, strict=True)
    ]

    assert_close(run_matmul(kernels, x, kernels.pack(experts[0], input_orders=orders[:1]), 50), expected[0])
    assert torch.equal(read_back(kernels, experts[0], input_orders=orders[:1])[:, orders[0]], experts[0].dense())
    out = torch.zeros(18, 60)
    kernels.moe_matmul(x, kernels.pack(stacked, input_orders=orders), int32([[1, 0]] * 9), out[:, 10:])
    assert_close(out[:, 10:], torch.stack(expected[::-1], dim=1).flatten(0, 1))
    assert not out[:, :10].any()


def test_an_input_order_that_points_outside_the_row_is_refused(cpu):
    with pytest.raises(ValueError, match="input order"):
        cpu.pack(torch.eye(2), input_orders=int32([[0, 2]]))


@pytest.mark.parametrize("exact_format", [None, INT8, Q6_K], ids=str)
@pytest.mark.parametrize("vocab_size", [3, 2001])
def test_refine_top_logits_makes_the_highest_logits_exact(kernels, exact_format, vocab_size):
    count = 5
    x = torch.randn(3, valid_width(exact_format, 70))
    weights = torch.randn(vocab_size, x.shape[1])
    matrix = kernels.pack(quantized(weights, exact_format))
    exact = run_matmul(kernels, x, matrix, vocab_size)
    approximate = run_matmul(kernels, x, kernels.pack(quantized(weights, INT4)), vocab_size)
    top_ids = approximate.topk(min(count, vocab_size)).indices
    assert not torch.equal(approximate.gather(1, top_ids), exact.gather(1, top_ids))

    refined = approximate.clone()
    kernels.refine_top_logits(x, matrix, count, refined)
    assert torch.equal(refined.gather(1, top_ids), exact.gather(1, top_ids))
    assert ((refined == exact) | (refined == approximate)).all()
    assert ((refined != approximate).sum(1) <= count * MAX_PANEL_WIDTH).all()
