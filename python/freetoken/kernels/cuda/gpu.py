"""What the kernels need to know about the GPU. It decides which tiles run, and never the bits of a result."""

from typing import Any, NamedTuple

import torch


class Gpu(NamedTuple):
    num_sms: int
    shared_memory_bytes: int  # the most that one program can have
    use_assembly: bool  # whether to unpack quantized weights with inline PTX, or with the plain form of the same values


def describe_gpu(device: torch.device, use_assembly: bool = False) -> Gpu:
    if device.type != "cuda":
        # Triton's interpreter. With so few SMs, the small matrices that it can afford reach every tile.
        return Gpu(num_sms=4, shared_memory_bytes=227 * 1024, use_assembly=False)
    properties: Any = torch.cuda.get_device_properties(device)  # torch's type stubs lack the second field
    return Gpu(properties.multi_processor_count, properties.shared_memory_per_block_optin, use_assembly)
