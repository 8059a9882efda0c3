"""What the flags of `freetoken serve` ask of the engine. None leaves the choice to the engine."""

from typing import Literal

import msgspec

DtypeName = Literal["auto", "bfloat16", "float16", "float32"]
KernelsName = Literal["auto", "torch"]
DrafterName = Literal["auto", "none", "lookup", "self", "model"]
QuantizationName = Literal["int8", "int4"]
# qwen3, deepseek_r1 and qwen3_coder are vLLM's names for think and qwen3_xml.
ReasoningName = Literal["auto", "none", "think", "mistral", "qwen3", "deepseek_r1"]
ToolCallsName = Literal["auto", "hermes", "qwen3_xml", "llama3_json", "mistral", "qwen3_coder"]

MAX_DRAFT_TOKENS = 32
CPU_ROWS, GPU_ROWS = 256, 1024  # in a step, by default


class EngineSettings(msgspec.Struct, frozen=True, kw_only=True):
    model: str  # a hub id or a folder; the tokenizer and the scheduler are always given a folder
    revision: str | None = None
    trust_remote_code: bool = False
    device: str = "auto"
    kernels: KernelsName = "auto"
    dtype: DtypeName = "auto"
    quantization: QuantizationName | None = None
    threads: int | None = None
    max_model_len: int | None = None
    max_num_seqs: int = 64
    max_num_batched_tokens: int | None = None
    gpu_memory_utilization: float = 0.9
    kv_cache_tokens: int | None = None
    drafter: DrafterName = "auto"
    draft_model: str | None = None  # as `model` is
    draft_tokens: int | None = None
    chat_template: str | None = None  # a path
    reasoning_parser: ReasoningName = "auto"
    tool_call_parser: ToolCallsName = "auto"
    watermark: str | None = None  # a path: the keys themselves must not reach a command line
