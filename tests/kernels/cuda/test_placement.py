"""What stays on the device and how often the host waits for it, seen on a fake gpu."""

from pathlib import Path

import pytest
import torch

from freetoken.errors import StartupError
from freetoken.grammar.constraint import constraint_to_grammar
from freetoken.kernels.cuda.backend import CudaKernels
from freetoken.kv_cache import PAGE_SIZE
from freetoken.message import Constraint, DetokenizeMsg, ErrorMsg
from freetoken.sampling.synthid import Watermark
from tests.support.engine import drafting, fix_costs, real_engine
from tests.support.fake_gpu import FAKE_DEVICE, FAKE_TOKEN, fake_gpu
from tests.support.models import save_watermark
from tests.support.requests import request, run

CONTROLS = {
    "temperature": 0.8,
    "top_p": 0.9,
    "logit_bias": {3: 1.0},
    "repetition_penalty": 1.2,
    "presence_penalty": 0.5,
    "min_tokens": 30,
}


def on_gpu(folder, speculator=None, **settings):
    return real_engine(folder, CudaKernels(FAKE_DEVICE), speculator, **settings)


def test_the_fake_gpu_catches_host_tensors():
    with fake_gpu():
        kernels, there, here = CudaKernels(FAKE_DEVICE), torch.ones(1, 4, device=FAKE_DEVICE), torch.ones(1, 4)
        with pytest.raises(RuntimeError, match="device"):
            there + here
        with pytest.raises(AssertionError, match="host tensor"):
            kernels.rms_norm(there, here[0], 1e-5, there)


@pytest.mark.parametrize("quantization", [None, "int8"])
@pytest.mark.parametrize("drafter", ["auto", "model"])
def test_no_host_tensor_strays_into_a_device_operation(one_layer_llama, tmp_path, drafter, quantization, monkeypatch):
    watermark = Watermark.load(Path(save_watermark(tmp_path)))  # its table must be real
    monkeypatch.setattr(Watermark, "load", lambda path: watermark)
    grammar = constraint_to_grammar(Constraint("regex", "(?s).*", "regex"))
    requests = [
        request(0, [1] * 20, [2], guidance_scale=2.0, max_tokens=9, **CONTROLS),
        request(1, [1] * 20, prediction=[FAKE_TOKEN] * 9, max_tokens=9, logprobs=2, prompt_logprobs=True),
        request(2, [1] * 20, max_tokens=9, grammar=grammar),
    ]
    settings = {"drafter": drafter, "draft_model": str(one_layer_llama) if drafter == "model" else None}
    with fake_gpu():
        engine = on_gpu(one_layer_llama, **settings, quantization=quantization, watermark="loaded")
        results = run(fix_costs(engine), *requests)
    assert all(result.tokens == [FAKE_TOKEN] * 9 and result.accepted for result in results)


def test_a_verify_step_waits_for_the_gpu_once(one_layer_llama):
    with fake_gpu() as gpu:
        engine = on_gpu(one_layer_llama, drafting(lambda draft_request: [FAKE_TOKEN, FAKE_TOKEN, 0]))
        for msg in [request(0, [1, 2]), request(1, [3], **CONTROLS), request(2, [4], [5], guidance_scale=2.0)]:
            engine.add_request(msg)
        engine.step()
        before = gpu.num_syncs
        messages = engine.step()
        assert gpu.num_syncs - before == 1
    assert [(type(msg), msg.drafted, len(msg.token_ids)) for msg in messages] == [(DetokenizeMsg, 3, 3)] * 3


def test_the_fake_gpu_counts_a_blocking_upload_as_a_wait():
    with fake_gpu() as gpu:
        torch.ones(1).to(FAKE_DEVICE, non_blocking=True)
        assert gpu.num_syncs == 0
        torch.ones(1).to(FAKE_DEVICE)
        torch.tensor([1], device=FAKE_DEVICE)
        assert gpu.num_syncs == 2


def test_a_processor_that_fails_ends_its_own_request_and_only_if_its_row_is_reached(one_layer_llama, monkeypatch):
    def failing(by_token, device):
        return lambda logits, reply: 1 / 0 if by_token.keys() & reply else logits

    monkeypatch.setattr("freetoken.sampling.processors.logit_bias", failing)
    with fake_gpu():
        engine = on_gpu(one_layer_llama, drafting(lambda draft_request: [9, 9]))
        engine.add_request(request(0, [1], logit_bias={FAKE_TOKEN: 1.0}))
        engine.add_request(request(1, [2], logit_bias={9: 1.0}))
        engine.step()
        failed, spared = engine.step()
    assert isinstance(failed, ErrorMsg)
    assert (spared.token_ids, spared.drafted) == ([FAKE_TOKEN], 2)


def test_every_graph_is_captured_before_the_first_request(one_layer_llama):
    with fake_gpu():
        engine = on_gpu(one_layer_llama, max_num_batched_tokens=300)
        captured = torch.cuda.CUDAGraph.call_count
        run(engine, *(request(uid, [uid] * 41 * uid or [0], max_tokens=3) for uid in range(6)))
        assert torch.cuda.CUDAGraph.call_count == captured == 20  # for 1, 2, 4, 8, 16, 24 ... 256 and 320 rows
        assert torch.cuda.CUDAGraph().replay.called


def test_the_cache_takes_the_share_of_the_gpu_that_it_is_given(one_layer_llama):
    def cache_bytes(share, free=1 << 30):
        with fake_gpu(free + (512 << 20), total=1 << 30):
            engine = on_gpu(one_layer_llama, gpu_memory_utilization=share, kv_cache_tokens=None, dtype="float32")
        return engine.scheduler.config.num_pages * PAGE_SIZE * 2 * 16 * 4

    assert cache_bytes(0.8) - cache_bytes(0.7) == pytest.approx(0.1 * 2**30, rel=1e-3)
    assert cache_bytes(0.8) < 0.8 * 2**30
    assert cache_bytes(0.8, free=int(0.7 * 2**30)) == cache_bytes(0.7)  # another program holds the rest


def test_too_little_memory_names_the_flag(one_layer_llama):
    message = r"not enough memory .* 0\.4 GB short with --gpu-memory-utilization 0\.1"
    with fake_gpu(1 << 30, 1 << 30), pytest.raises(StartupError, match=message):
        on_gpu(one_layer_llama, gpu_memory_utilization=0.1, kv_cache_tokens=None)


def test_running_out_while_loading_names_the_flag(one_layer_llama, monkeypatch):
    def fail(*args, **kwargs):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(CudaKernels, "new_kv_layer", fail)
    with fake_gpu(), pytest.raises(StartupError, match=r"ran out of memory .* --gpu-memory-utilization"):
        on_gpu(one_layer_llama)
