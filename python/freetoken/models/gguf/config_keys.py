"""Checked access to the metadata keys that describe a GGUF file's model."""

from typing import Annotated, Any, TypeVar

import msgspec
import numpy as np

from freetoken.errors import StartupError
from freetoken.models.gguf.file import GgufModel

_Value = TypeVar("_Value")
_Size = Annotated[int, msgspec.Meta(gt=0)]
_Number = Annotated[float, msgspec.Meta(ge=0, le=float(np.finfo(np.float32).max))]
_Count = Annotated[int, msgspec.Meta(ge=0)]


class ModelKeys:
    """A key is given without the architecture's name, which leads it in the file. With no default it is required."""

    def __init__(self, model: GgufModel, architecture: str) -> None:
        self.model = model
        self.architecture = architecture
        # The last blocks may be multi-token prediction heads, which are no part of the model itself.
        self.num_blocks = self.size("block_count")
        self.num_layers = self.num_blocks - self.count("nextn_predict_layers")
        if not 0 < self.num_layers <= len(model.tensors):
            raise self.error(f"it claims {self.num_layers} layers, and has {len(model.tensors)} tensors")

    def __contains__(self, key: str) -> bool:
        return f"{self.architecture}.{key}" in self.model.metadata

    def get(self, key: str, kind: Any, default: Any = None) -> Any:
        name = f"{self.architecture}.{key}"
        if key not in self:
            if default is None:
                raise self.error(f"its metadata has no {name}")
            return default
        try:
            return msgspec.convert(self.model.metadata[name], kind)
        except msgspec.ValidationError as error:
            raise self.error(f"its {name} has a bad value: {error}") from error

    def size(self, key: str, default: int | None = None) -> int:
        """A positive integer. A list with the same one for every layer will do."""
        value = self.get(key, _Size | list[_Size], default)
        return int(self.common(key, value) if isinstance(value, list) else value)

    def count(self, key: str) -> int:
        """Zero if the key is absent."""
        return int(self.get(key, _Count, 0))

    def number(self, key: str, default: float | None = None) -> float:
        """The file has a float32, whose shortest decimal is the value that was converted: 0.1, not 0.100000001."""
        return float(str(np.float32(self.get(key, _Number, default))))

    def layer_sizes(self, key: str) -> list[int]:
        value = self.get(key, _Size | list[_Size])
        return self._for_layers(key, value) if isinstance(value, list) else [value] * self.num_layers

    def layer_flags(self, key: str, period: int | None = None) -> list[bool]:
        """The file lists the flags, or gives a period, in which every layer's but the last one's is set."""
        value = self.get(key, _Size | list[bool | int], period)
        if isinstance(value, list):
            return [bool(flag) for flag in self._for_layers(key, value)]
        return [(index + 1) % value != 0 for index in range(self.num_layers)]

    def common(self, key: str, values: list[int]) -> int:
        """The value that these layers must share."""
        if len(set(values)) != 1:
            raise self.unsupported(f"a {key} that varies between layers in this way")
        return values[0]

    def has_tensor(self, name: str) -> bool:
        """Whether any layer has it."""
        return any(f"blk.{index}.{name}" in self.model.tensors for index in range(self.num_layers))

    def error(self, cause: str) -> StartupError:
        return StartupError(f"cannot load {self.model.path}: {cause}")

    def unsupported(self, feature: str) -> StartupError:
        return self.error(f"it has {feature}, which is not supported")

    def _for_layers(self, key: str, values: list[_Value]) -> list[_Value]:
        if len(values) < self.num_layers:
            raise self.error(f"its {self.architecture}.{key} lacks an entry for some layers")
        return values[: self.num_layers]
