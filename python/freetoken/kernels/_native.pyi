"""The C++ extension, defined in csrc/bindings.cpp. `interface.py` documents the kernels."""

import enum
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

_Floats: TypeAlias = NDArray[np.float32]
_Ints: TypeAlias = NDArray[np.int32]
_Bytes: TypeAlias = NDArray[np.uint8]

PAGE_SIZE: int
EXPERT_ALIGN: int

def supported_isas() -> list[str]: ...

class Dtype(enum.Enum):
    float32 = 0
    float16 = 1
    bfloat16 = 2
    int8 = 3

class CodeKind(enum.Enum):
    integer = 0
    iq4 = 1
    e2m1 = 2
    e4m3 = 3

class ScaleType(enum.Enum):
    float32 = 0
    float16 = 1
    bfloat16 = 2
    float8_e8m0fnu = 3

class OffsetKind(enum.Enum):
    none = 0
    added = 1
    zero_point = 2

class GroupScaleKind(enum.Enum):
    none = 0
    uint6 = 1
    int8 = 2
    e4m3 = 3

class WeightFormat:
    def __init__(
        self,
        bits: int,
        codes: CodeKind,
        block_size: int,
        scale_type: ScaleType,
        offsets: OffsetKind,
        group_scales: GroupScaleKind,
        group_size: int,
        scale_divides: bool,
        /,
    ) -> None: ...

class Matrix:
    def __init__(
        self,
        backend: Backend,
        dtype: Dtype,
        format: WeightFormat | None,
        num_outputs: int,
        num_inputs: int,
        buffer: _Bytes,
        input_orders: _Ints | None,
    ) -> None: ...
    @staticmethod
    def num_bytes(
        backend: Backend, dtype: Dtype, format: WeightFormat | None, num_outputs: int, num_inputs: int
    ) -> int: ...

class KvLayer:
    def __init__(self, dtype: Dtype, num_pages: int, num_kv_heads: int, head_dim: int, buffer: _Bytes, /) -> None: ...
    @staticmethod
    def num_bytes(dtype: Dtype, num_pages: int, num_kv_heads: int, head_dim: int, /) -> int: ...
    def copy_page(self, source: int, target: int, /) -> None: ...

class AttentionMetadata:
    def __init__(self, positions: _Ints, sequences: _Ints, page_table: _Ints) -> None: ...

class DeltaNetLayer:
    def __init__(
        self, conv: _Floats, decay_rates: _Floats, dt_bias: _Floats, states: _Floats, positions: _Ints, ring: _Floats
    ) -> None: ...

class Activation:
    def __init__(self, linear: float, cubic: float, limit: float, up_offset: float, is_sigmoid: bool, /) -> None: ...

class Recording: ...

class Backend:
    def __init__(self, isa: str, num_threads: int, /) -> None: ...
    def record(self, recording: Recording | None) -> None: ...
    def replay(self, recording: Recording, /) -> None: ...
    def quantize(self, weights: _Bytes, dtype: Dtype, format: WeightFormat, parts: list[_Bytes | None], /) -> None: ...
    def touch_pages(self, matrix: Matrix, /) -> None: ...
    def pack_plain(self, weights: _Bytes, matrix: Matrix, first_output: int, /) -> None: ...
    def pack_quantized(self, parts: list[_Bytes | None], matrix: Matrix, first_output: int, /) -> None: ...
    def embed(self, tokens: _Ints, table: Matrix, out: _Floats) -> None: ...
    def matmul(self, x: _Floats, matrix: Matrix, out: _Floats, accumulate: bool) -> None: ...
    def matmul_glu(
        self, x: _Floats, matrix: Matrix, gate_up: _Floats, out: _Floats, activation: Activation
    ) -> None: ...
    def refine_top_logits(self, x: _Floats, matrix: Matrix, count: int, out: _Floats) -> None: ...
    def copy(self, x: _Floats, out: _Floats) -> None: ...
    def cache_hidden_states(
        self, hidden: _Floats, metadata: AttentionMetadata, lengths: _Ints, page_states: _Floats
    ) -> None: ...
    def previous_hidden_states(
        self, hidden: _Floats, metadata: AttentionMetadata, page_states: _Floats, out: _Floats
    ) -> None: ...
    def affine(self, x: _Floats, scale: float, bias: _Floats) -> None: ...
    def indexed_affine(self, x: _Floats, indices: _Ints, scales: _Floats | None, biases: _Floats | None) -> None: ...
    def softcap(self, x: _Floats, cap: float) -> None: ...
    def rms_norm(self, x: _Floats, weight: _Floats, eps: float, out: _Floats, accumulate: bool) -> None: ...
    def qk_norm(self, qkv: _Floats, weights: _Floats, eps: float) -> None: ...
    def glu(self, gate: _Floats, up: _Floats, out: _Floats, activation: Activation) -> None: ...
    def rope(self, queries: _Floats, cos_sin: _Floats, positions: _Ints) -> None: ...
    def rope_and_cache(self, qkv: _Floats, cos_sin: _Floats, metadata: AttentionMetadata, cache: KvLayer) -> None: ...
    def attention(
        self,
        qkv: _Floats,
        metadata: AttentionMetadata,
        cache: KvLayer,
        scale: float,
        out: _Floats,
        window: int,
        sinks: _Floats | None,
        skips_first_key: bool,
        window_ends: _Ints | None,
    ) -> None: ...
    def gated_delta_rule(
        self, inputs: _Floats, layer: DeltaNetLayer, metadata: AttentionMetadata, state_table: _Ints, out: _Floats
    ) -> None: ...
    def topk_softmax(
        self, router_logits: _Floats, renormalize: bool, topk_ids: _Ints, topk_weights: _Floats
    ) -> None: ...
    def moe_matmul(self, x: _Floats, matrix: Matrix, topk_ids: _Ints, out: _Floats) -> None: ...
    def moe_sum(self, x: _Floats, topk_weights: _Floats, out: _Floats, accumulate: bool) -> None: ...
    def log_softmax(self, logits: _Floats, out: _Floats) -> None: ...
    def top_tokens(self, logits: _Floats, count: int) -> list[int]: ...
    def truncate(self, logits: _Floats, top_k: int, top_p: float, min_p: float, out: _Floats) -> None: ...
    def synthid_tournament(self, logits: _Floats, g_values: _Bytes, out: _Floats) -> None: ...
    def sample_row(self, logits: _Floats, noise_key: int | None, max_margin: float) -> tuple[int, float]: ...
