"""AutoRound's own checkpoints, which hold their tensors in GPTQ's or AWQ's layout."""

from typing import Any

from freetoken.models.readers.prequantized.awq import awq_weight
from freetoken.models.readers.prequantized.gptq import GroupedIntegers, Override, gptq_weight
from freetoken.models.readers.prequantized.method import unsupported
from freetoken.models.readers.prequantized.parts import Module
from freetoken.models.readers.stored import StoredTensor

_PACKING_FORMATS = ("auto_round:auto_gptq", "auto_round:auto_awq", "auto_round:gptqmodel", "auto_round")


class AutoRound(GroupedIntegers):
    data_type: str = "int"
    packing_format: str | None = None
    backend: Any = None  # where early versions name the packing format
    extra_config: dict[str, Override] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.data_type.startswith("int"):
            raise unsupported(f"AutoRound's data_type {self.data_type!r}", "int")
        self.packing_format = self.packing_format or self.backend
        if self.packing_format not in _PACKING_FORMATS:
            raise unsupported(f"AutoRound's packing_format {self.packing_format!r}", ", ".join(_PACKING_FORMATS))

    @property
    def overrides(self) -> list[Override]:
        return [*super().overrides, *(self.extra_config or {}).values()]

    def join(self, module: Module) -> StoredTensor:
        if self.packing_format == "auto_round:auto_awq":
            return awq_weight(module, self.tiles)
        return gptq_weight(module, self, is_v1=self.packing_format == "auto_round:auto_gptq")
