"""AutoRound's own checkpoints, which hold their tensors in GPTQ's or AWQ's layout."""

from freetoken.models.readers.prequantized.awq import awq_weight
from freetoken.models.readers.prequantized.gptq import GroupedIntegers, Override, gptq_weight
from freetoken.models.readers.prequantized.method import unsupported
from freetoken.models.readers.prequantized.parts import Module
from freetoken.models.readers.stored import StoredTensor

# By `packing_format`.
_LAYOUTS = {
    "auto": "gptq",
    "auto_round:auto_gptq": "gptq",
    "auto_round:gptq": "gptq",
    "auto_round": "gptq_v2",
    "auto_round:gptqmodel": "gptq_v2",
    "auto_round:auto_awq": "awq",
    "auto_round:awq": "awq",
}


class AutoRound(GroupedIntegers):
    data_type: str = "int"
    packing_format: str | None = None
    backend: str | None = None  # where early versions name the packing format
    extra_config: dict[str, Override] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.data_type.startswith("int"):
            raise unsupported(f"AutoRound's data_type {self.data_type!r}", "int")
        if self._packing_format not in _LAYOUTS:
            raise unsupported(f"AutoRound's packing_format {self._packing_format!r}", ", ".join(_LAYOUTS))

    @property
    def overrides(self) -> list[Override]:
        return [*super().overrides, *(self.extra_config or {}).values()]

    def join(self, module: Module) -> StoredTensor:
        layout = _LAYOUTS[self._packing_format]
        return awq_weight(module, self.tiles) if layout == "awq" else gptq_weight(module, self, is_v1=layout == "gptq")

    @property
    def _packing_format(self) -> str:
        return self.packing_format or self.backend or "auto"
