"""A CUDA device made of torch's fake tensors, for testing device placement and host-device syncs without a GPU.

A fake tensor has a shape, a dtype and a device but no data, and torch refuses to mix it with a CPU tensor.
"""

import contextlib
from types import SimpleNamespace
from unittest import mock

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only
from triton.runtime.jit import KernelInterface

from freetoken.models.checkpoint import Checkpoint

FAKE_DEVICE = torch.device("cuda:0")
FAKE_TOKEN = 5  # every number read back from the device, and so every sampled token
_H100_PROPERTIES = SimpleNamespace(multi_processor_count=132, shared_memory_per_block_optin=227 * 1024)


class _SyncCounter(TorchFunctionMode):
    """Counts the calls that would make the host wait for the GPU."""

    waits = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        on_gpu = len(args) > 0 and isinstance(args[0], Tensor) and args[0].is_cuda
        if on_gpu and function in _DRIVERLESS_REPLACEMENTS:
            result = _DRIVERLESS_REPLACEMENTS[function](*args, **kwargs)
        else:
            result = function(*args, **kwargs)

        if isinstance(result, Tensor) and function in (Tensor.to, Tensor.cpu, Tensor.copy_, torch.tensor):
            source = args[1] if function is Tensor.copy_ else args[0]
            source_on_gpu = isinstance(source, Tensor) and source.is_cuda
            is_download = source_on_gpu and not result.is_cuda
            is_blocking_upload = result.is_cuda and not source_on_gpu and not kwargs.get("non_blocking")
            if is_download or is_blocking_upload:
                self.num_syncs += 1
        return result

    def synchronize(self, device=None):
        self.num_syncs += 1

    def read(self, tensor):
        """Stands in for `tolist` and `item`."""
        if tensor.is_cuda:
            self.num_syncs += 1
        return _nested_list(tensor.shape)


def _nested_list(shape):
    if not shape:
        return FAKE_TOKEN
    return [_nested_list(shape[1:])] * shape[0]


def _getitem(tensor, index):
    """Index on the meta device, which gives the result's shape."""

    def to_meta(gpu_tensor):
        assert gpu_tensor.is_cuda, "an index is a host tensor"
        return torch.empty(gpu_tensor.shape, dtype=gpu_tensor.dtype, device="meta")

    result = to_meta(tensor)[tree_map_only(Tensor, to_meta, index)]
    return tensor.new_empty(result.shape)


def _setitem(tensor, index, value):
    """An in-place add checks the value's device and shape."""
    _getitem(tensor, index).add_(value)


# These methods initialize the CUDA driver before fake tensors can intercept them, and a CPU build of torch has none.
_DRIVERLESS_REPLACEMENTS = {
    Tensor.__getitem__: _getitem,
    Tensor.__setitem__: _setitem,
    Tensor.__invert__: torch.ops.aten.bitwise_not.default,
    Tensor.copy_: torch.ops.aten.copy_.default,
}


def _fake_launch(*args, **kwargs):
    for argument in [*args, *kwargs.values()]:
        if isinstance(argument, Tensor):
            assert argument.device == FAKE_DEVICE, "a kernel got a host tensor"


@contextlib.contextmanager
def fake_gpu(free=80 << 30, total=80 << 30):
    """Fake a GPU with `free` of `total` bytes available. Yields the sync counter. Checkpoints read as zeros."""
    syncs = _SyncCounter()
    with (
        mock.patch.multiple(
            torch.cuda,
            mem_get_info=lambda device: (free, total),
            get_device_properties=lambda device: _H100_PROPERTIES,
            synchronize=syncs.synchronize,
            graph=mock.DEFAULT,
            CUDAGraph=mock.DEFAULT,
        ),
        mock.patch.object(KernelInterface, "__getitem__", lambda kernel, grid: _fake_launch),
        mock.patch.object(Checkpoint, "read", lambda checkpoint, name, *shape: torch.zeros(shape)),
        mock.patch.object(FakeTensor, "tolist", lambda tensor: syncs.read(tensor)),
        mock.patch.object(FakeTensor, "item", lambda tensor: syncs.read(tensor)),
        FakeTensorMode(allow_non_fake_inputs=True),
        syncs,
    ):
        yield syncs
