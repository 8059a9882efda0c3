"""A CUDA device made of fake tensors. They hold no numbers, but torch refuses to mix them with the host's."""

import contextlib
from unittest import mock

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only
from triton.runtime.jit import KernelInterface

from freetoken.models.checkpoint import Checkpoint

CARD = torch.device("cuda:0")
ANSWER = 5  # every number that is read back from it


class _Reads(TorchFunctionMode):
    """Counts the calls that would wait for the card."""

    waits = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        on_card = bool(args) and isinstance(args[0], Tensor) and args[0].is_cuda
        result = (_NEED_A_DRIVER.get(function, function) if on_card else function)(*args, **kwargs)
        if isinstance(result, Tensor) and function in (Tensor.to, Tensor.cpu, Tensor.copy_, torch.tensor):
            source = args[function is Tensor.copy_]
            crosses = getattr(source, "is_cuda", False) != result.is_cuda
            self.waits += crosses and not (result.is_cuda and kwargs.get("non_blocking"))
        return result

    def synchronize(self, device=None):
        self.waits += 1

    def read(self, tensor):
        self.waits += tensor.is_cuda
        return _filled(tensor.shape)


def _index(tensor, index):
    def outline(each):
        assert each.is_cuda, "an index is a host tensor"
        return torch.empty(each.shape, dtype=each.dtype, device="meta")

    return tensor.new_empty(outline(tensor)[tree_map_only(Tensor, outline, index)].shape)


# These ask for a driver before fake tensors get a say, and a CPU build of torch has none.
_NEED_A_DRIVER = {
    Tensor.__getitem__: _index,
    Tensor.__setitem__: lambda tensor, index, value: _index(tensor, index).add_(value),
    Tensor.copy_: torch.ops.aten.copy_.default,
}


def _filled(shape):
    return [_filled(shape[1:])] * shape[0] if shape else ANSWER


def _launch(*args, **options):
    assert all(each.device == CARD for each in args if isinstance(each, Tensor)), "a kernel got a host tensor"


@contextlib.contextmanager
def fake_card(free=80 << 30, total=80 << 30):
    reads = _Reads()
    cuda = {
        "mem_get_info": lambda device: (free, total),
        "synchronize": reads.synchronize,
        "graph": mock.DEFAULT,
        "CUDAGraph": mock.DEFAULT,
    }
    with (
        mock.patch.multiple(torch.cuda, **cuda),
        mock.patch.object(KernelInterface, "__getitem__", lambda kernel, grid: _launch),
        mock.patch.object(Checkpoint, "read", lambda checkpoint, name, *shape: torch.zeros(shape)),
        mock.patch.multiple(FakeTensor, tolist=lambda each: reads.read(each), item=lambda each: reads.read(each)),
        FakeTensorMode(allow_non_fake_inputs=True),
        reads,
    ):
        yield reads
