"""Choosing a back end for a device."""

import logging

import torch

from freetoken.errors import StartupError
from freetoken.kernels.interface import Kernels
from freetoken.kernels.reference import ReferenceKernels

log = logging.getLogger(__name__)


def select_kernels(device_name: str, threads: int) -> Kernels:
    device = _find_device(device_name)
    if device.type == "cpu":
        try:
            from freetoken.kernels.cpu import CpuKernels
        except ImportError as error:
            log.warning(
                "THE C++ KERNELS ARE MISSING (%s). Using the torch back end, which is much slower. "
                "Install freetoken again with a C++20 compiler on the PATH.",
                error,
            )
        else:
            torch.set_num_threads(1)  # torch's idle threads spin, on the cores that ours need
            return CpuKernels(threads)
    torch.set_num_threads(threads)
    return ReferenceKernels(device)


def _find_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(name)
        torch.zeros(1, device=device).item()
    except Exception as error:  # torch has a different kind for each way that a device can be absent
        raise StartupError(f"--device {name} cannot be used: {str(error).splitlines()[0]}") from error
    return device
