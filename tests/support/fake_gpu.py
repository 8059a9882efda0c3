"""A CUDA device made of torch's fake tensors, for testing device placement and host-device syncs without a GPU.

A fake tensor has a shape, a dtype and a device but no data, and torch refuses to mix it with a CPU tensor.
"""

import contextlib
import inspect
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only
from triton.runtime.jit import JITFunction, KernelInterface

from freetoken.kernels.lazy_matrix import LazyMatrix
from freetoken.models.checkpoint import Checkpoint

FAKE_DEVICE = torch.device("cuda:0")
FAKE_TOKEN = 1  # every number read back from the device: each step samples this token, and gains just one
_H100_PROPERTIES = SimpleNamespace(multi_processor_count=132, shared_memory_per_block_optin=227 * 1024)


class _FakeStream(TorchFunctionMode):
    """Counts the calls that would make the host wait for the GPU, and refuses to read what has not been waited for."""

    def __init__(self):
        super().__init__()
        self.num_syncs = 0
        self.kernel_variants = set()  # that have been launched, and so would have been compiled
        self._num_queued = 0  # events and downloads
        self._num_done = 0  # of those, as far as the host knows

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function is Tensor.pin_memory:
            pinned = args[0].clone()
            pinned.is_fake_pinned = True
            return pinned
        if function is Tensor.numpy and hasattr(args[0], "queue_index"):
            self.assert_done(args[0].queue_index)
            return np.full(args[0].shape, FAKE_TOKEN, np.float32 if args[0].is_floating_point() else np.int32)

        on_gpu = len(args) > 0 and isinstance(args[0], Tensor) and args[0].is_cuda
        if on_gpu and function in _DRIVERLESS_REPLACEMENTS:
            result = _DRIVERLESS_REPLACEMENTS[function](*args, **kwargs)
        else:
            result = function(*args, **kwargs)

        if isinstance(result, Tensor) and function in (Tensor.to, Tensor.cpu, Tensor.copy_, torch.tensor):
            source = args[1] if function is Tensor.copy_ else args[0]
            self._copy(source, result, kwargs.get("non_blocking", False))
        return result

    def _copy(self, source, target, non_blocking):
        source_on_gpu = isinstance(source, Tensor) and source.is_cuda
        if source_on_gpu == target.is_cuda:
            return
        if source_on_gpu and non_blocking:
            target.queue_index = self.enqueue()
        elif not (non_blocking and hasattr(source, "is_fake_pinned")):
            self.synchronize()

    def launch(self, kernel, *args, **options):
        for argument in [*args, *options.values()]:
            if isinstance(argument, Tensor):
                assert argument.device == FAKE_DEVICE, "a kernel got a host tensor"
        self.kernel_variants.add((kernel.__name__, *_specialization(kernel, args), *options.items()))

    @contextlib.contextmanager
    def capture(self, graph, pool):
        """Stands in for `torch.cuda.graph`. A replay runs no Python, so a pass's waits can be seen only here."""
        num_syncs = self.num_syncs
        yield
        assert self.num_syncs == num_syncs, "the host waited for the GPU during a capture"

    def enqueue(self):
        self._num_queued += 1
        return self._num_queued

    def wait_for(self, queue_index):
        self.num_syncs += 1
        self._num_done = max(self._num_done, queue_index)

    def assert_done(self, queue_index):
        assert queue_index <= self._num_done, "the host read a result that it has not waited for"

    def synchronize(self, device=None):
        self.wait_for(self._num_queued)

    def read(self, tensor):
        """Stands in for `tolist` and `item`."""
        if tensor.is_cuda:
            self.synchronize()
        return np.full(tensor.shape, FAKE_TOKEN).tolist()


class _FakeEvent:
    def __init__(self, stream, enable_timing):
        self._stream = stream

    def record(self):
        self._queue_index = self._stream.enqueue()

    def synchronize(self):
        self._stream.wait_for(self._queue_index)

    def elapsed_time(self, later):
        self._stream.assert_done(later._queue_index)
        return later._queue_index - self._queue_index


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
    Tensor.contiguous: partial(torch.clone, memory_format=torch.contiguous_format),
}


def _specialization(kernel, args):
    """What Triton compiles into a variant, apart from the alignment of tensors, since fake ones have no address."""
    decorator_options = vars(kernel) if isinstance(kernel, JITFunction) else kernel.kwargs
    unspecialized = decorator_options["do_not_specialize"] or ()
    for name, argument in zip(inspect.signature(kernel.fn).parameters, args, strict=False):
        if isinstance(argument, Tensor):
            yield argument.dtype
        elif isinstance(argument, int) and name not in unspecialized:
            yield argument == 1, argument % 16 == 0
        else:
            yield type(argument)


def _matrix_of_zeros(checkpoint, name, *shape):
    return replace(LazyMatrix.of(torch.zeros(shape).flatten(0, -2)), name=name)


@contextlib.contextmanager
def fake_gpu(free=80 << 30, total=80 << 30):
    """Fake a GPU with `free` of `total` bytes available. Yields its stream. Checkpoints read as zeros."""
    stream = _FakeStream()
    with (
        mock.patch.multiple(
            torch.cuda,
            mem_get_info=lambda device: (free, total),
            get_device_properties=lambda device: _H100_PROPERTIES,
            synchronize=stream.synchronize,
            Event=partial(_FakeEvent, stream),
            graph=stream.capture,
            CUDAGraph=mock.DEFAULT,
        ),
        mock.patch.object(KernelInterface, "__getitem__", lambda kernel, grid: partial(stream.launch, kernel)),
        mock.patch.object(Checkpoint, "read", lambda checkpoint, name, *shape: torch.zeros(shape)),
        mock.patch.object(Checkpoint, "matrix", _matrix_of_zeros),
        mock.patch.object(FakeTensor, "tolist", lambda tensor: stream.read(tensor)),
        mock.patch.object(FakeTensor, "item", lambda tensor: stream.read(tensor)),
        mock.patch.object(FakeTensor, "__float__", lambda tensor: float(stream.read(tensor.sum()))),
        FakeTensorMode(allow_non_fake_inputs=True),
        stream,
    ):
        yield stream
