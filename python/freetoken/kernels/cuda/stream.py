"""Copies between the host and a GPU that do not block the host, and events for timing queued work."""

from collections.abc import Callable
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor


class CudaEvent:
    def __init__(self) -> None:
        self._event = torch.cuda.Event(enable_timing=True)
        self._event.record()

    def seconds_since(self, earlier: "CudaEvent") -> float:
        return float(earlier._event.elapsed_time(self._event)) / 1000

    def wait(self) -> None:
        self._event.synchronize()


class CudaStream:
    """Both copies go through pinned memory, as a copy from or to ordinary memory can wait for the stream.

    torch's allocator does not hand a pinned block out again until the copy that uses it has ended.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def upload(self, array: NDArray[Any]) -> Tensor:
        return torch.from_numpy(array).contiguous().pin_memory().to(self._device, non_blocking=True)

    def download(self, *tensors: Tensor) -> Callable[[], list[NDArray[Any]]]:
        copies = [tensor.to("cpu", non_blocking=True) for tensor in tensors]  # torch pins the target of such a copy
        copied = CudaEvent()

        def wait() -> list[NDArray[Any]]:
            copied.wait()
            return [copy.numpy() for copy in copies]

        return wait

    def record_event(self) -> CudaEvent:
        return CudaEvent()
