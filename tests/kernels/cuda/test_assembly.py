"""The interpreter cannot run the inline PTX that unpacks codes, so this emulates its few instructions."""

import re

import pytest
import torch

from freetoken.kernels.cuda.assembly import unpacking_ptx
from freetoken.kernels.cuda.layout import choose_layout
from freetoken.kernels.quantized import Quantized
from tests.support.weights import FORMATS

# One format for each kind of code.
KINDS = {(each.bits, each.codes, each.zero_point): each for each in FORMATS.values()}


def lop3(a, b, c, table):
    result = 0
    for row in range(8):
        if table >> row & 1:
            result = result | (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c)
    return result


def prmt(a, b, selectors):
    assert not (selectors & 0x8888).any(), "that bit would spread a byte's sign"
    return sum(((b << 32 | a) >> 8 * (selectors >> 4 * byte & 7) & 0xFF) << 8 * byte for byte in range(4))


def fma(dtype):
    def run(*registers):
        a, b, c = (each.int().view(dtype).double().view(-1, 2) for each in registers)
        return (a * b + c).to(dtype).flatten().view(torch.int32).long()

    return run


INSTRUCTIONS = {
    "mov.b32": lambda a: a,
    "and.b32": lambda a, b: a & b,
    "shl.b32": lambda a, b: a << b,
    "shr.u32": lambda a, b: a >> b,
    "lop3.b32": lop3,
    "prmt.b32": prmt,
    "fma.rn.bf16x2": fma(torch.bfloat16),
    "fma.rn.f16x2": fma(torch.float16),
}


def emulate(ptx, low_words, high_words):
    """The words are int16, two to a register. Returns `$0` as int32."""
    inputs = {"$1": low_words, "$2": high_words}
    registers = {name: words.view(torch.int32).long() & 0xFFFFFFFF for name, words in inputs.items()}
    for opcode, operands in re.findall(r"^(\w\S*) (.*);$", ptx, re.MULTILINE):
        target, *sources = operands.split(", ")
        values = (registers[each] if each in registers else torch.tensor([int(each, 0)]) for each in sources)
        registers[target] = INSTRUCTIONS[opcode](*values) & 0xFFFFFFFF
    return registers["$0"].int()


def code_values(weight_format, codes):

    scales = torch.ones(1, len(codes) // weight_format.block_size)
    return Quantized(weight_format, codes[None].to(torch.uint8), scales).dequantize()[0]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("weight_format", KINDS.values(), ids=str)
def test_the_assembly_gives_the_value_of_every_code_in_every_word(weight_format, dtype):
    """Each word is tried in both halves of a register, beside a random one."""
    layout = choose_layout(weight_format, 256, dtype)
    low_words, high_words = (torch.cat([torch.randperm(2**16)[:, None] for _ in range(2)], 1).flatten() for _ in "lh")
    for shift in range(0, 16, layout.low_bits):
        for high_shift in (shift, shift + 2) if layout.high_bits else (0,):
            high_codes = high_words >> high_shift & (1 << layout.high_bits) - 1
            codes = low_words >> shift & (1 << layout.low_bits) - 1 | high_codes << layout.low_bits
            ptx = unpacking_ptx(layout, shift, high_shift, dtype == torch.bfloat16)
            values = emulate(ptx, low_words.short(), high_words.short()).view(dtype).float()
            expected = code_values(weight_format, codes)
            is_number = ~expected.isnan()  # a checkpoint with a NaN is refused
            assert torch.equal(values[is_number], expected[is_number])
