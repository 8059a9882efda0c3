"""A GGUF file that llama.cpp's converter wrote gives the logprobs of the checkpoint that it came from."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from freetoken.kernels.weight_formats import MXFP4, Q8_0
from freetoken.models.loading import ModelSource
from tests.models import test_published as published
from tests.support.gguf_models import LLAMA3_ROPE, LONG_ROPE, logprob_error, prompt_logprobs
from tests.support.models import FAMILIES, TINY_VOCAB, perturb, save_tiny_model

YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 64}
GEMMA3 = {
    "num_hidden_layers": 7,
    "head_dim": 20,
    "query_pre_attn_scalar": 20,
    "sliding_window": 21,
    "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    "rope_local_base_freq": 5000.0,
}
NARROW = {"hidden_size": 16, "intermediate_size": 8, "num_attention_heads": 2}

# By name: the model_type and its settings. These leave out what a GGUF file cannot say, such as Mistral's window.
CAUSAL = {
    "llama": ("llama", FAMILIES["llama"]),
    "llama with linear RoPE": ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 2.0}}),
    "llama 3": ("llama", {"rope_parameters": LLAMA3_ROPE, "tie_word_embeddings": True}),
    "mistral": ("mistral", {"sliding_window": None, "head_dim": 20}),
    "mixtral": ("mixtral", FAMILIES["mixtral"]),
    "smollm3": ("smollm3", {"num_hidden_layers": 5, "no_rope_layer_interval": 2}),
    "phi3": ("phi3", FAMILIES["phi3"]),
    "phi3 with LongRoPE": ("phi3", {"original_max_position_embeddings": 64, "rope_parameters": LONG_ROPE}),
    "qwen2": ("qwen2", {}),
    "qwen2 with YaRN": ("qwen2", {"rope_parameters": YARN | {"beta_fast": 4.0, "attention_factor": 1.25}}),
    "qwen3": ("qwen3", FAMILIES["qwen3"]),
    "qwen3_moe": ("qwen3_moe", FAMILIES["qwen3_moe"] | {"norm_topk_prob": True, "mlp_only_layers": []}),
    "gemma3": ("gemma3_text", GEMMA3),
    "gemma3 27B": ("gemma3_text", GEMMA3 | NARROW | {"num_hidden_layers": 62, "query_pre_attn_scalar": 8}),
}
PUBLISHED = published.CONFIGS | {
    "gpt_oss": published.GPT_OSS | {"swiglu_limit": 7.0},
    "mistral small": published.wrapped(
        "mistral3",
        published.TEXT | {"model_type": "mistral", "intermediate_size": 100, "sliding_window": None},
        published.TOWER,
    ),
    "qwen3_5 in whole blocks": published.wrapped(
        "qwen3_5", published.QWEN3_5 | {"intermediate_size": 96, "linear_value_head_dim": 16}, published.QWEN_TOWER
    ),
}
NAMES = [*CAUSAL, *PUBLISHED]
VARIANTS = {  # the file type, the converter's options, and the checkpoints
    "plain": ("ALL_F32", {}, NAMES),
    "fused QKV": ("ALL_F32", {"fuse_qkv": True}, ["llama", "qwen2", "qwen3_5", "gemma4", "gemma4 E2B", "gpt_oss"]),
    "fused experts": ("ALL_F32", {"fuse_gate_up_exps": True}, ["qwen3_5_moe"]),
    "Q8_0": ("MOSTLY_Q8_0", {}, ["qwen3_5 in whole blocks"]),
}


def save_published(folder, name):
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(PUBLISHED[name]))
    torch.manual_seed(0)
    model_class = AutoModelForCausalLM if name == "gpt_oss" else AutoModelForImageTextToText
    model = perturb(model_class.from_config(AutoConfig.from_pretrained(folder), dtype=torch.float32))
    model.save_pretrained(folder, save_original_format=PUBLISHED[name]["model_type"] == "mistral3")
    (folder / "config.json").write_text(json.dumps(PUBLISHED[name] | {"architectures": [type(model).__name__]}))
    if name == "gpt_oss":
        published.as_mxfp4(model, folder)
    elif name == "qwen3_vl_moe":
        published.edit_tensors(
            folder, lambda ts: {k: v.mT.contiguous() if ".experts." in k else v for k, v in ts.items()}
        )
    elif name.startswith("qwen3_5"):
        published.edit_tensors(folder, with_mtp_head)


def with_mtp_head(tensors):
    last_layer = "model.language_model.layers.3."
    head = {name.replace(last_layer, "mtp.layers.0."): -each for name, each in tensors.items() if last_layer in name}
    return tensors | head | {"mtp.fc.weight": torch.ones(64, 128), "mtp.norm.weight": torch.ones(64)}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """Has a folder `{name}` for each checkpoint, and files `{name} {variant}.gguf`."""
    assert os.environ.get("LLAMA_CPP_SOURCE"), "set LLAMA_CPP_SOURCE to llama.cpp's source folder"
    root = tmp_path_factory.mktemp("converted")
    for name, (family, settings) in CAUSAL.items():
        save_tiny_model(root / name, dtype=torch.float32, family=family, **settings)
    for name in PUBLISHED:
        save_published(root / name, name)
    for name in NAMES:
        if name.startswith("gemma"):  # the converter cuts the embeddings down to the vocabulary
            vocab = {"model": {"vocab": list(range(TINY_VOCAB))}, "added_tokens": []}
            (root / name / "tokenizer.json").write_text(json.dumps(vocab))
    jobs = [
        (str(root / name), str(root / f"{name} {variant}.gguf"), file_type, options)
        for variant, (file_type, options, names) in VARIANTS.items()
        for name in names
    ]
    script = Path(__file__).with_name("convert_to_gguf.py")
    subprocess.run([sys.executable, script], input=json.dumps(jobs), text=True, check=True)
    return root


@pytest.mark.parametrize(
    ("name", "variant"), [(name, each) for each in VARIANTS if each != "Q8_0" for name in VARIANTS[each][2]]
)
def test_a_converted_model_gives_the_logprobs_of_its_original(root, reference, name, variant):
    path = root / f"{name} {variant}.gguf"
    tolerance = 1e-5 if name == "llama 3" else 0  # the divisors of its frequencies are rounded
    assert logprob_error(path, root / name, reference) <= tolerance
    assert (MXFP4 in ModelSource(path).footprint.formats) == (name == "gpt_oss")


def test_long_rope_uses_its_short_factors_in_a_short_context(root, reference):
    name = "phi3 with LongRoPE"
    path = root / f"{name} plain.gguf"
    assert logprob_error(path, root / name, reference, prompt_length=30, max_model_len=60) == 0
    short, long = (prompt_logprobs(path, reference, prompt_length=30, max_model_len=each) for each in (60, 200))
    assert not short.allclose(long, atol=0.01)


def test_a_quantized_delta_net_gets_its_value_heads_in_order(root, reference):
    name = "qwen3_5 in whole blocks"
    path = root / f"{name} Q8_0.gguf"
    assert ModelSource(path).footprint.formats[0] == Q8_0
    assert logprob_error(path, root / name, reference) < 0.3  # and about 2 with the heads out of order
