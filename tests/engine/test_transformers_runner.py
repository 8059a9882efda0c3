"""Models that only transformers can run."""

import shutil

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from freetoken.engine.build import build_engine
from freetoken.errors import StartupError
from freetoken.runtime.hub import find_model
from freetoken.settings import EngineSettings
from tests.support.models import assert_generates_as_transformers, edit_json, save_tiny_model
from tests.support.requests import request, run

PROMPTS = [list(range(3, 40)), [*range(3, 40), 7], [9]]
LINEAR = {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
MODELS = {
    "hybrid": LINEAR
    | {"family": "qwen3_5_text", "head_dim": 32, "linear_conv_kernel_dim": 5}
    | {"layer_types": ["linear_attention", "full_attention"]},
    "positioned": {
        "family": "bamba",
        "attn_layer_indices": [1],
        "mamba_n_heads": 6,
        "mamba_d_state": 8,
        "mamba_chunk_size": 8,
    },
    "recurrent": {"family": "mamba"},
    "windowed": {"family": "gemma2", "sliding_window": 9, "head_dim": 16},
    "another activation": {"hidden_act": "relu"},
    "a window that it ignores": {"hidden_act": "relu", "sliding_window": 9},
    "capped logits": {"family": "gemma3_text", "head_dim": 16, "final_logit_softcapping": 2.0},
    "another rope": {
        "rope_parameters": {"rope_type": "proportional", "rope_theta": 99.0, "partial_rotary_factor": 0.5}
    },
}


def served(folder, **settings):
    settings = {"device": "cpu", "dtype": "float32", "threads": 1, "max_num_batched_tokens": 16} | settings
    engine, ready = build_engine(EngineSettings(model=str(folder), **settings))
    assert "transformers on cpu" in ready.summary
    return engine


@pytest.mark.parametrize("name", MODELS)
def test_batched_chunked_and_preempted_replies_are_those_of_generate(tmp_path, caplog, name):
    folder = save_tiny_model(tmp_path, **MODELS[name])
    engine = served(folder, kv_cache_tokens=112)
    asked = [request(uid, prompt, max_tokens=20, logprobs=5, speculation=4) for uid, prompt in enumerate(PROMPTS)]
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    for prompt, result in zip(PROMPTS, run(engine, *asked), strict=True):
        assert_generates_as_transformers(model, prompt, result, 20, 2e-4)
    assert engine.scheduler.totals.preemptions
    assert not engine.scheduler.totals.drafted
    assert not engine.executor.runner._states
    assert "It does not speculate" in caplog.text


@pytest.mark.parametrize("name", ["hybrid", "windowed"])
def test_prompts_are_scored_and_guidance_works(tmp_path, name):
    folder, prompt = save_tiny_model(tmp_path, **MODELS[name]), PROMPTS[0]
    msg = request(0, prompt, [5, 6], max_tokens=8, logprobs=0, prompt_logprobs=True, guidance_scale=2.0)
    (result,) = run(served(folder), msg)
    model, ids = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32), torch.tensor([prompt])
    expected = model(ids).logits[0].log_softmax(-1)[range(len(prompt) - 1), prompt[1:]]
    assert [each.chosen for each in result.prompt_logprobs] == pytest.approx(expected.tolist(), abs=2e-4)
    guided = model.generate(ids, max_new_tokens=8, guidance_scale=2.0, negative_prompt_ids=torch.tensor([[5, 6]]))
    assert result.tokens == guided[0, len(prompt) :].tolist()


@pytest.mark.parametrize(("max_model_len", "prompt_length"), [(32, 20), (None, 60)], ids=["short", "long"])
def test_longrope_factors_follow_max_model_len_and_not_the_chunks(tmp_path, max_model_len, prompt_length):
    rope = {"rope_type": "longrope", "rope_theta": 500.0, "original_max_position_embeddings": 32}
    rope |= {"short_factor": [1.0, 1.1, 1.2, 1.3, 1.4, 1.5], "long_factor": [1, 2, 3, 4, 5, 9]}
    folder = save_tiny_model(tmp_path, hidden_act="relu", rope_parameters=rope)
    prompt = list(range(3, 3 + prompt_length))
    (result,) = run(served(folder, max_model_len=max_model_len), request(0, prompt, max_tokens=8, logprobs=5))
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    assert_generates_as_transformers(model, prompt, result, 8, 2e-4)


def test_a_sequence_that_the_model_fails_on_fails_alone(tmp_path):
    engine = served(save_tiny_model(tmp_path, hidden_act="relu"))
    engine.add_request(request(0, [10**6]))
    engine.add_request(request(1, [1], max_tokens=1))
    failed, spared = engine.step()
    assert (failed.status, spared.finish_reason) == (500, "length")


def test_gpt2_matches_transformers():
    folder = find_model("openai-community/gpt2")
    prompt = AutoTokenizer.from_pretrained(folder).encode(
        "The three longest rivers in Europe, from north to south, are"
    )
    engine = served(folder, max_num_batched_tokens=8)
    (result,) = run(engine, request(0, prompt, max_tokens=12, logprobs=5))
    assert_generates_as_transformers(AutoModelForCausalLM.from_pretrained(folder), prompt, result, 12, 1e-3)
    assert engine.scheduler.config.max_model_len == 1024


def test_weights_that_are_not_safetensors_go_to_transformers(tiny, tmp_path):
    shutil.copy(tiny / "config.json", tmp_path)
    torch.save(load_file(tiny / "model.safetensors"), tmp_path / "pytorch_model.bin")
    (result,) = run(served(tmp_path), request(0, [1], max_tokens=3))
    assert len(result.tokens) == 3


def test_remote_code_runs_only_when_it_is_trusted(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    folder, witness = shutil.copytree(tiny, tmp_path / "model"), tmp_path / "ran"
    (folder / "own.py").write_text(
        f"from transformers import LlamaConfig, LlamaForCausalLM\nopen({str(witness)!r}, 'w').close()\n"
        "class Config(LlamaConfig): model_type = 'own'\nclass Model(LlamaForCausalLM): config_class = Config\n"
    )
    classes = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    edit_json(folder / "config.json", model_type="own", auto_map=classes)
    with pytest.raises(StartupError, match="pass --trust-remote-code"):
        served(folder)
    assert not witness.exists()
    assert len(run(served(folder, trust_remote_code=True), request(0, [1], max_tokens=3))[0].tokens) == 3
    assert witness.exists()


def test_what_needs_our_decoder_is_refused_with_the_reason(tmp_path, tiny):
    folder = save_tiny_model(tmp_path, hidden_act="relu")
    with pytest.raises(StartupError, match=r"--quantization .* its activation is 'relu'"):
        served(folder, quantization="int8")
    with pytest.raises(StartupError, match=r"--draft-model cannot draft.* its activation is 'relu'"):
        served(tiny, draft_model=str(folder))
    (folder / "model.safetensors").write_bytes((folder / "model.safetensors").read_bytes()[:-50])
    with pytest.raises(StartupError, match="truncated"):
        served(folder)
