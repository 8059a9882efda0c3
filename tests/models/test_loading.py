import shutil
import subprocess
import sys

import pytest
import torch

from freetoken.errors import StartupError
from freetoken.models.config_json import load_config
from freetoken.models.generation import load_generation_config
from freetoken.models.rope import build_cos_sin_cache, read_rope
from tests.support.engine import real_engine
from tests.support.models import edit_json as edit


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "model")


def test_every_eos_id_of_the_checkpoint_counts(folder):
    edit(folder / "config.json", eos_token_id=0)
    edit(folder / "generation_config.json", eos_token_id=[7, 9, 10**6])
    assert load_generation_config(folder, 131).eos_token_ids == {0, 7, 9}


def test_older_spellings_are_read(folder):
    older = {"rope_theta": 77.0, "rope_scaling": {"type": "linear", "factor": 2}, "torch_dtype": "float16"}
    edit(folder / "config.json", rope_parameters=None, dtype=None, head_dim=None, **older)
    config = load_config(folder)
    assert (config.dtype, config.head_dim) == ("float16", 12)
    assert torch.equal(
        build_cos_sin_cache(config.layers[0].rope, 4, 2)[1, 2:], (1 / 77 ** torch.tensor([0, 0.5]) / 2).sin()
    )


def test_a_config_saved_on_windows_is_read(folder, tiny):
    path = folder / "config.json"
    path.write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert load_config(folder) == load_config(tiny)


def test_rotations_do_not_depend_on_the_context_length():
    rope = read_rope({"rope_type": "default", "rope_theta": 1e4}, 5000)
    assert torch.equal(build_cos_sin_cache(rope, 10, 301)[:301], build_cos_sin_cache(rope, 10, 5000)[:301])


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model_type": "gpt2", "architectures": None}, "has no tensor"),
        ({"model_type": "unheard_of"}, "cannot load the model .*unheard_of"),
        ({"attention_bias": True}, "no tensor .*q_proj.bias"),
        ({"num_key_value_heads": 4}, "must divide"),
        ({"quantization_config": {"bits": 4}}, "quantized"),
        ({"rope_parameters": {"rope_type": "longrope", "long_factor": [1], "short_factor": [1]}}, "6 numbers"),
        ({"vocab_size": "many"}, "vocab_size"),
        ({"intermediate_size": 99}, "gate_proj.weight has shape"),
        ({"rope_scaling": "linear"}, "config.json"),
        ({"num_hidden_layers": 1}, "more layers"),
        ({"num_hidden_layers": 3}, "no tensor model.layers.2"),
    ],
)
def test_a_config_that_cannot_be_honoured_is_refused(folder, changes, cause):
    edit(folder / "config.json", **changes)
    with pytest.raises(StartupError, match=cause):
        real_engine(folder)


def test_gguf_is_refused_by_name(tmp_path):
    (tmp_path / "model.gguf").write_bytes(b"GGUF")
    with pytest.raises(StartupError, match="GGUF files, which are not supported"):
        real_engine(tmp_path)


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_loading_never_holds_two_copies_of_the_weights(smol):
    code = f"""if True:
        import re, pathlib
        from freetoken.kernels.cpu import CpuKernels
        from freetoken.models.loading import ModelSource
        def peak(): return int(re.search(r"VmHWM:\\s*(\\d+)", pathlib.Path("/proc/self/status").read_text())[1]) * 1024
        source = ModelSource({str(smol)!r})
        before = peak()
        source.load(CpuKernels(1), 16)
        print((peak() - before) / source.weight_bytes)"""
    assert 0.9 < float(subprocess.check_output([sys.executable, "-c", code])) < 1.3


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
def test_a_truncated_or_missing_file_is_named(folder, name):
    (folder / name).write_bytes((folder / name).read_bytes()[:-50])
    with pytest.raises(StartupError, match=name):
        real_engine(folder)
    (folder / name).unlink()
    with pytest.raises(StartupError, match=name):
        real_engine(folder)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"max_model_len": 257}, "more than the model's 256"),
        ({"max_model_len": 200, "kv_cache_tokens": 100}, "raise --kv-cache-tokens"),
        ({"kv_cache_tokens": 10**13}, "not enough memory"),
    ],
)
def test_limits_that_cannot_be_met_are_refused(tiny, settings, cause):
    with pytest.raises(StartupError, match=cause):
        real_engine(tiny, **settings)


def test_a_small_cache_shortens_the_context_and_says_so(tiny, caplog):
    assert real_engine(tiny, kv_cache_tokens=100).scheduler.config.max_model_len == 100
    assert "context is cut from 256" in caplog.text
