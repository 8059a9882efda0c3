"""Inline PTX that turns a pair of codes into a pair of 16-bit floats, with no integer-to-float conversion.

Both float types hold every code's value, and every step here is exact. The input `$1` is two words of the low plane,
`$2` is two words with the high bits, and the result is `$0`.
"""

import torch
import triton

from freetoken.kernels.cuda.layout import Layout
from freetoken.kernels.weight_formats import CODE_TABLES

# Truth tables of `lop3`.
_AND_OR = "0xEA"  # (a & b) | c
_AND_XOR = "0x6A"  # (a & b) ^ c

_SMALL_FLOATS = {"e2m1": (1, 1), "e4m3": (3, 7)}  # the mantissa's bits, and the exponent's bias
_IQ4_BYTES = bytes(int(value) + 128 for value in CODE_TABLES["iq4"])
IQ4_TABLE_WORDS = tuple(int.from_bytes(_IQ4_BYTES[start : start + 4], "little") for start in range(0, 16, 4))


@triton.constexpr_function
def unpacking_ptx(layout: Layout, shift: int, high_shift: int, is_bfloat16: bool) -> str:
    """For the codes at these shifts in the words of the two planes. The layout's shared zero point is subtracted."""
    return _Unpacker(is_bfloat16).unpack(layout, shift, high_shift)


class _Unpacker:
    """Writes the instructions. Each leaves its result in the register `pair`, until an FMA ends them."""

    def __init__(self, is_bfloat16: bool) -> None:
        self._dtype = torch.bfloat16 if is_bfloat16 else torch.float16
        self._pair_type = "bf16x2" if is_bfloat16 else "f16x2"
        self._mantissa_bits, self._exponent_bias = (7, 127) if is_bfloat16 else (10, 15)

    def unpack(self, layout: Layout, shift: int, high_shift: int) -> str:
        if layout.codes in _SMALL_FLOATS:
            lines = self._widen_floats(layout, shift)
        elif layout.codes == "iq4":
            lines = [_shift("pair", "$1", -shift), *_look_up_iq4(), *self._convert_integers(8, 128)]
        elif layout.high_bits:
            lines = [
                _shift("pair", "$1", -shift),
                _shift("other", "$2", 4 - high_shift),
                f"lop3.b32 pair, pair, other, {_twice(0xF)}, 0xE4",  # c ? a : b
                *self._convert_integers(layout.bits, layout.zero_point),
            ]
        else:
            lines = [_shift("pair", "$1", -shift), *self._convert_integers(layout.bits, layout.zero_point)]
        return "{\n.reg .b32 pair, other, index, factor, addend;\n" + "".join(f"{line};\n" for line in lines) + "}"

    def _convert_integers(self, bits: int, zero_point: int) -> list[str]:
        """The last mantissa bit of 128 in bfloat16, and of 1024 in float16, is worth 1. So OR-ing a code into that base
        gives `base + code`, and a subtraction leaves the code.
        """
        base = 1 << self._mantissa_bits
        if bits <= self._mantissa_bits:
            return [
                f"lop3.b32 pair, pair, {_twice((1 << bits) - 1)}, {self._constant(base)}, {_AND_OR}",
                f"mov.b32 addend, {self._constant(-base - zero_point)}",
                *self._fma(1),
            ]
        # A byte's top bit does not fit in bfloat16's mantissa. It chooses the addend, by the exponent's last bit.
        if zero_point:
            choose = [f"lop3.b32 addend, pair, {_twice(0x80)}, {self._constant(-256)}, {_AND_XOR}"]  # or -128
        else:
            choose = [
                f"lop3.b32 addend, pair, {_twice(0x80)}, {self._constant(128)}, {_AND_OR}",  # or 256
                f"mov.b32 factor, {self._constant(1)}",
                f"mov.b32 other, {self._constant(-256)}",
                f"fma.rn.{self._pair_type} addend, addend, factor, other",
            ]
        return [*choose, f"lop3.b32 pair, pair, {_twice(0x7F)}, {self._constant(base)}, {_AND_OR}", *self._fma(1)]

    def _widen_floats(self, layout: Layout, shift: int) -> list[str]:
        """Move the sign, exponent and mantissa to their places. A product corrects the bias, of subnormals too."""
        mantissa_bits, exponent_bias = _SMALL_FLOATS[layout.codes]
        position = self._mantissa_bits - mantissa_bits
        magnitude_mask = (1 << layout.bits - 1) - 1
        return [
            _shift("pair", "$1", position - shift),
            f"and.b32 pair, pair, {_twice(magnitude_mask << position)}",
            _shift("other", "$1", 16 - layout.bits - shift),
            f"lop3.b32 pair, other, {_twice(0x8000)}, pair, {_AND_OR}",
            f"mov.b32 addend, {self._constant(-0.0)}",
            *self._fma(2.0 ** (self._exponent_bias - exponent_bias)),
        ]

    def _fma(self, factor: float) -> list[str]:
        """Ampere has no other arithmetic in bfloat16."""
        return [f"mov.b32 factor, {self._constant(factor)}", f"fma.rn.{self._pair_type} $0, pair, factor, addend"]

    def _constant(self, value: float) -> str:
        return _twice(int(torch.tensor(value, dtype=self._dtype).view(torch.uint16)))


def _look_up_iq4() -> list[str]:
    """Replaces each nibble with a byte, its value plus 128. `prmt` picks among 8 bytes, so each half takes one."""
    first, second, third, fourth = (f"{word:#010x}" for word in IQ4_TABLE_WORDS)
    return [
        "prmt.b32 index, pair, 0, 0x20",
        "and.b32 other, index, 0x0707",
        f"prmt.b32 pair, {first}, {second}, other",
        f"prmt.b32 other, {third}, {fourth}, other",
        "shr.u32 index, index, 1",
        f"lop3.b32 index, index, 0x0404, 0x0200, {_AND_OR}",
        "prmt.b32 pair, pair, other, index",
    ]


def _shift(target: str, source: str, left: int) -> str:
    return f"shl.b32 {target}, {source}, {left}" if left > 0 else f"shr.u32 {target}, {source}, {-left}"


def _twice(half: int) -> str:
    return f"{half * 0x10001:#010x}"
