"""The GPU's executor on a CPU: the C++ model kernels and the reference step kernels."""

from unittest import mock

from freetoken.kernels import step_reference
from freetoken.kernels.cpu import CpuKernels
from freetoken.kernels.step_reference import ReferenceStepKernels, device_noise_key
from freetoken.sampling.noise import noise_key

_SEED_BY_HASH = {noise_key(seed, 0): seed for seed in range(1000)}


def _cpu_noise_key(seed_low, seed_high, output_index):
    seed = _SEED_BY_HASH.get(seed_high << 32 | seed_low)
    return device_noise_key(seed_low, seed_high, output_index) if seed is None else noise_key(seed, output_index)


class OverlappedKernels(CpuKernels, ReferenceStepKernels):
    """Small seeds get the CPU's noise, so that the two executors must agree to the last bit.

    With `drafts_on_host`, a test's drafts come from a cheap drafter, for which the executor waits before it queues a
    step. Otherwise they come from a draft model, and the step is queued while the last one's tokens are unseen.
    """

    asynchronous = True

    def __init__(self, drafts_on_host=False):
        CpuKernels.__init__(self, 1)
        ReferenceStepKernels.__init__(self, self)
        self.drafts_on_host = drafts_on_host
        self.num_waits = 0

    def padded_num_rows(self, num_rows):
        return num_rows

    def capture(self, step):
        return step

    def download(self, *tensors):
        arrays = super().download(*tensors)

        def wait():
            self.num_waits += 1
            return arrays()

        return wait

    def sample_rows(self, *args, **kwargs):
        with mock.patch.object(step_reference, "device_noise_key", _cpu_noise_key):
            return super().sample_rows(*args, **kwargs)
