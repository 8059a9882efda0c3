"""What a quantization method provides."""

from typing import ClassVar

import msgspec

from freetoken.errors import StartupError
from freetoken.models.readers.prequantized.parts import Module
from freetoken.models.readers.stored import StoredTensor


class Method(msgspec.Struct):
    """Its fields are the keys of `quantization_config` that bear on the weights, and `__post_init__` checks them."""

    default_dtype: ClassVar[str | None] = None  # for a config.json that names none

    def join(self, module: Module) -> StoredTensor:
        """The module's weight, as `[outputs, inputs]` or `[experts, outputs, inputs]`."""
        raise NotImplementedError


def unsupported(what: str, supported: str | None = None) -> StartupError:
    advice = f"these are: {supported}" if supported else "use the 16-bit checkpoint, with --quantization"
    return StartupError(f"{what} is not supported; {advice}")
