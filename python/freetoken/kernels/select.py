"""Choosing a back end for a device."""

import logging
import time

import torch

from freetoken.errors import StartupError
from freetoken.kernels.check import KernelFault, ModelShape, check_kernels
from freetoken.kernels.interface import Kernels
from freetoken.kernels.reference import ReferenceKernels

log = logging.getLogger(__name__)


def select_kernels(device_name: str, threads: int, shape: ModelShape | None, own: bool = True) -> Kernels:
    """With no `shape` they will only sample, for a model that torch runs."""
    device = _find_device(device_name)
    kernels = None
    if own and device.type == "cpu":
        kernels = _cpu(threads if shape else 1)
    elif own and shape and device.type == "cuda":
        kernels = _cuda(device, shape)
    torch.set_num_threads(1 if kernels and shape else threads)  # its idle threads spin, on cores that ours need
    return kernels or ReferenceKernels(device)


def _cpu(threads: int) -> Kernels | None:
    try:
        from freetoken.kernels.cpu import CpuKernels
    except ImportError as error:
        log.warning(
            "THE C++ KERNELS ARE MISSING (%s). Using the torch back end, which is much slower. "
            "Install freetoken again with a C++20 compiler on the PATH.",
            error,
        )
        return None
    return CpuKernels(threads)


def _cuda(device: torch.device, shape: ModelShape) -> Kernels | None:
    log.info("Checking the GPU kernels. The first start on a machine compiles them, which takes a minute or so.")
    start = time.perf_counter()
    try:
        if torch.cuda.get_device_capability(device) < (8, 0):
            raise KernelFault(f"{torch.cuda.get_device_name(device)} is older than Ampere")
        from freetoken.kernels.cuda.backend import CudaKernels

        kernels = CudaKernels(device)
        check_kernels(kernels, shape)
    except Exception as error:  # Triton may be missing, or fail in its compiler, in the C compiler or in the driver
        _require_usable(device)
        log.error(
            "THE GPU KERNELS FAILED THEIR CHECK (%s). Using the torch back end, which is much slower.",
            error,
            exc_info=not isinstance(error, KernelFault | ImportError),
        )
        return None
    log.info("The GPU kernels passed in %.1f s.", time.perf_counter() - start)
    return kernels


def _require_usable(device: torch.device) -> None:
    """After a kernel's bad access, every CUDA call in this process fails."""
    try:
        torch.cuda.synchronize(device)
    except RuntimeError as error:
        reason = str(error).splitlines()[0]
        raise StartupError(f"the GPU kernels crashed in their check ({reason}): start with --kernels torch") from error


def _find_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        probe = torch.zeros(1, device=name)
        probe.item()
    except Exception as error:  # torch has a different kind for each way that a device can be absent
        raise StartupError(f"--device {name} cannot be used: {str(error).splitlines()[0]}") from error
    if probe.is_cuda:
        torch.cuda.set_device(probe.device)  # Triton launches on the current one
    return probe.device
