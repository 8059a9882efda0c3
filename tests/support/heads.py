"""Tiny random targets with draft heads, in each published layout. `HEADS[name](folder)` returns the engine's settings.

The heads' configs and tensors are written by name, as their authors publish them. No tensor comes from torch's
generator, whose stream may change, because the references' logits for these weights are kept in fixtures.
"""

import copy
import json
import zlib
from functools import partial

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from tests.support.models import FAMILIES, GEMMA4, GEMMA4_SMALL

VOCAB = 132  # an assistant's centroids must divide it
DRAFT_VOCAB = 101
HIDDEN = 72
MASK_TOKEN_ID = 129
# The fewest layers for which EAGLE-3's default taps, which are 2, n // 2 and n - 3, all differ.
NUM_TAPPED_LAYERS = 7

SLIDING, FULL = "sliding_attention", "full_attention"

_TARGET = {
    "vocab_size": VOCAB,
    "hidden_size": HIDDEN,
    "intermediate_size": 100,
    "num_hidden_layers": NUM_TAPPED_LAYERS,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "eos_token_id": None,
    "bos_token_id": None,
    "pad_token_id": None,
}
# All that may differ from the target's does, so that a value taken from the wrong config shows.
_HEAD_LAYERS = {
    "vocab_size": VOCAB,
    "hidden_size": HIDDEN,
    "intermediate_size": 88,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "head_dim": 28,
    "hidden_act": "silu",
    "attention_bias": False,
    "max_position_embeddings": 256,
    "rms_norm_eps": 0.01,
    "rope_theta": 500.0,
    "rope_scaling": None,
    "tie_word_embeddings": False,
}


def _generator(name):
    return np.random.RandomState(zlib.crc32(name.encode()))  # NumPy has frozen this class's streams


def random_tensor(name, shape):
    """Depends on its arguments alone. Matrices keep their inputs' size, and nothing is a constant."""
    generator = _generator(name)
    if "norm" in name or name.endswith(("scale", "layer_scalar")):
        values = generator.uniform(0.5, 1.5, shape)
    elif name.endswith("A_log"):
        values = generator.uniform(-5, -1, shape)
    else:
        values = generator.uniform(-1, 1, shape) * (3 / shape[-1]) ** 0.5
    return torch.tensor(values).to(torch.bfloat16)


def _random_tensors(shapes):
    """Named apart from the target's, so that a head's own embedding or LM head is not a copy."""
    return {name: random_tensor(f"head.{name}", shape) for name, shape in shapes.items()}


def _save_randomized(model, folder):
    for name, weight in model.state_dict().items():
        weight.copy_(random_tensor(name, tuple(weight.shape)))
    if model.config.tie_word_embeddings:  # or else each token would predict itself
        model.get_decoder().norm.weight.data[::2] *= -1
    model.to(torch.bfloat16).save_pretrained(folder)
    return folder


def _target_config(overrides):
    config = copy.deepcopy(_TARGET | overrides)  # the config classes modify nested dicts in place
    if "layer_types" in config:
        config["num_hidden_layers"] = len(config["layer_types"])
    return config


def save_target(folder, family="llama", **overrides):
    config = AutoConfig.for_model(family, **_target_config(overrides))
    return _save_randomized(AutoModelForCausalLM.from_config(config), folder)


def _save_head(folder, config, tensors, pickled=False):
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(config))
    if pickled:
        torch.save(tensors, folder / "pytorch_model.bin")
    else:
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def _settings(target, head):
    return {"model": str(target), "draft_model": str(head)}


def _mlp_shapes(prefix, hidden_size, intermediate_size):
    return {
        f"{prefix}.gate_proj.weight": (intermediate_size, hidden_size),
        f"{prefix}.up_proj.weight": (intermediate_size, hidden_size),
        f"{prefix}.down_proj.weight": (hidden_size, intermediate_size),
    }


def _attention_shapes(prefix, config, num_inputs=HIDDEN, has_qk_norm=True):
    """With the layer's two norms."""
    head_dim = config["head_dim"]
    query_size = config["num_attention_heads"] * head_dim
    key_size = config["num_key_value_heads"] * head_dim
    shapes = {
        f"{prefix}.input_layernorm.weight": (HIDDEN,),
        f"{prefix}.post_attention_layernorm.weight": (HIDDEN,),
        f"{prefix}.self_attn.q_proj.weight": (query_size, num_inputs),
        f"{prefix}.self_attn.k_proj.weight": (key_size, num_inputs),
        f"{prefix}.self_attn.v_proj.weight": (key_size, num_inputs),
        f"{prefix}.self_attn.o_proj.weight": (HIDDEN, query_size),
    }
    if has_qk_norm:
        shapes |= {f"{prefix}.self_attn.{name}.weight": (head_dim,) for name in ("q_norm", "k_norm")}
    return shapes


def _layer_shapes(prefix, config, num_inputs=HIDDEN):
    attention = _attention_shapes(prefix, config, num_inputs, has_qk_norm=config["model_type"] == "qwen3")
    return attention | _mlp_shapes(f"{prefix}.mlp", HIDDEN, config["intermediate_size"])


def _reduced_vocabulary():
    """`d2t` holds what to add to a draft id, and not the target's id itself."""
    target_ids = torch.tensor(np.sort(_generator("d2t").permutation(VOCAB)[:DRAFT_VOCAB]))
    return {
        "d2t": target_ids - torch.arange(DRAFT_VOCAB),
        "t2d": torch.isin(torch.arange(VOCAB), target_ids),
    } | _random_tensors({"lm_head.weight": (DRAFT_VOCAB, HIDDEN)})


def _speculators_config(algorithm, architecture, target, layers, **fields):
    verifier_architectures = json.loads((target / "config.json").read_text())["architectures"]
    return {
        "architectures": [architecture],
        "speculators_model_type": algorithm,
        "speculators_version": "0.9.0",
        "speculators_config": {
            "algorithm": algorithm,
            "default_proposal_method": "greedy",
            "proposal_methods": [{"proposal_type": "greedy", "speculative_tokens": 3}],
            "verifier": {"architectures": verifier_architectures, "name_or_path": "tiny/target"},
        },
        "transformer_layer_config": layers,
        "target_hidden_size": None,
        "dtype": "bfloat16",
    } | fields


def save_mtp(folder, is_moe=False):
    """Qwen3.5 in its multimodal wrapper, with the head among its tensors."""
    family = "qwen3_5_moe" if is_moe else "qwen3_5"
    rope = {"rope_type": "default", "rope_theta": 500.0, "partial_rotary_factor": 0.5}
    rope |= {"mrope_interleaved": True, "mrope_section": [2, 2, 2]}
    # transformers takes the classes of the head's norms from the last layer, which in every Qwen3.5 has attention.
    layer_types = ["linear_attention", FULL] * 2
    text = _target_config(FAMILIES[f"{family}_text"] | {"rope_parameters": rope, "layer_types": layer_types})
    text |= {"mtp_num_hidden_layers": 1, "mtp_use_dedicated_embeddings": False}
    vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 2, "out_hidden_size": HIDDEN}
    vision |= {"patch_size": 2, "num_position_embeddings": 4}
    config = AutoConfig.for_model(family, text_config=text, vision_config=vision)
    target = _save_randomized(AutoModelForImageTextToText.from_config(config), folder / "target")

    shapes = {f"mtp.{name}.weight": (HIDDEN,) for name in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")}
    shapes |= {"mtp.fc.weight": (HIDDEN, 2 * HIDDEN)} | _attention_shapes("mtp.layers.0", text)
    query_and_gate_size = 2 * text["num_attention_heads"] * text["head_dim"]
    shapes["mtp.layers.0.self_attn.q_proj.weight"] = (query_and_gate_size, HIDDEN)
    mlp = "mtp.layers.0.mlp"
    if is_moe:
        shapes[f"{mlp}.gate.weight"] = (text["num_experts"], HIDDEN)
        shapes[f"{mlp}.shared_expert_gate.weight"] = (1, HIDDEN)
        shapes |= _mlp_shapes(f"{mlp}.shared_expert", HIDDEN, text["shared_expert_intermediate_size"])
        for expert in range(text["num_experts"]):
            shapes |= _mlp_shapes(f"{mlp}.experts.{expert}", HIDDEN, text["moe_intermediate_size"])
    else:
        shapes |= _mlp_shapes(mlp, HIDDEN, text["intermediate_size"])
    edit_tensors(target, **_random_tensors(shapes))
    return {"model": str(target), "draft_model": None}


def _eagle3_shapes(first_layer, layers, num_taps=3):
    shapes = {"fc.weight": (HIDDEN, num_taps * HIDDEN), "norm.weight": (HIDDEN,)}
    shapes |= _layer_shapes(first_layer, layers, 2 * HIDDEN) | {f"{first_layer}.hidden_norm.weight": (HIDDEN,)}
    for index in range(1, layers["num_hidden_layers"]):
        shapes |= _layer_shapes(f"layers.{index}", layers)
    return shapes


def save_eagle3(folder):
    """The original layout. Its context is that of its training, and shorter than the texts that it serves."""
    config = _HEAD_LAYERS | {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "torch_dtype": "float16"}
    config |= {"draft_vocab_size": DRAFT_VOCAB, "max_position_embeddings": 32}
    tensors = _random_tensors(_eagle3_shapes("midlayer", config)) | _reduced_vocabulary()
    tensors = {name: each.half() if each.is_floating_point() else each for name, each in tensors.items()}
    return _settings(save_target(folder / "target"), _save_head(folder / "head", config, tensors, pickled=True))


def save_speculators_eagle3(folder, family="llama", num_layers=1, draft_vocab_size=DRAFT_VOCAB, **fields):
    target = save_target(folder / "target", family, head_dim=12)
    layers = _HEAD_LAYERS | {"model_type": family, "num_hidden_layers": num_layers}
    fields = {"draft_vocab_size": draft_vocab_size, "norm_before_residual": False} | fields
    config = _speculators_config("eagle3", "Eagle3Speculator", target, layers, **fields)

    num_taps = len(fields.get("eagle_aux_hidden_state_layer_ids", range(3)))
    shapes = _eagle3_shapes("layers.0", layers, num_taps)
    shapes |= {"embed_tokens.weight": (VOCAB, HIDDEN), "lm_head.weight": (VOCAB, HIDDEN)}
    if fields.get("norm_before_fc"):
        shapes["input_norm.weight"] = (num_taps * HIDDEN,)
    if fields.get("fc_norm"):
        shapes |= {f"fc_norm.{tap}.weight": (HIDDEN,) for tap in range(num_taps)}
    tensors = _random_tensors(shapes) | (_reduced_vocabulary() if draft_vocab_size < VOCAB else {})
    return _settings(target, _save_head(folder / "head", config, tensors))


def _dflash_layers(layer_types, sliding_window):
    layers = _HEAD_LAYERS | {"model_type": "qwen3", "num_hidden_layers": len(layer_types), "layer_types": layer_types}
    return layers | {"sliding_window": sliding_window, "use_sliding_window": sliding_window is not None}


def _dflash_tensors(layers, num_taps):
    shapes = {"fc.weight": (HIDDEN, num_taps * HIDDEN), "hidden_norm.weight": (HIDDEN,), "norm.weight": (HIDDEN,)}
    for index in range(layers["num_hidden_layers"]):
        shapes |= _layer_shapes(f"layers.{index}", layers)
    return _random_tensors(shapes)


def _save_dflash(folder, target, layers, dflash_config, **fields):
    """The original layout, whose `target_layer_ids` name the layers whose outputs are tapped."""
    config = layers | {
        "architectures": ["DFlashDraftModel"],
        "auto_map": {"AutoModel": "dflash.DFlashDraftModel"},
        "dflash_config": {"mask_token_id": MASK_TOKEN_ID} | dflash_config,
        "num_target_layers": AutoConfig.from_pretrained(target).num_hidden_layers,
        "dtype": "bfloat16",
    }
    tensors = _dflash_tensors(layers, len(dflash_config["target_layer_ids"]))
    return _settings(target, _save_head(folder / "head", config | fields, tensors))


def save_dflash(folder):
    target = save_target(folder / "target", "qwen3", head_dim=20)
    return _save_dflash(folder, target, _dflash_layers([FULL] * 3, None), {"target_layer_ids": [1, 2, 4]}, block_size=8)


def save_dflash_sliding(folder):
    """For Gemma, which scales its embeddings and caps its logits, though by other amounts than the head does."""
    target = save_target(folder / "target", "gemma4_text", **GEMMA4)
    dflash_config = {"target_layer_ids": [0, 2], "block_size": 8, "final_logit_softcapping": 3.0}
    dflash_config |= {"input_embedding_scale": 2.5, "output_multiplier": 1.7}
    return _save_dflash(folder, target, _dflash_layers([SLIDING, FULL], 13), dflash_config)


def save_dflash_hybrid(folder, sliding_window=256):
    """For Qwen3.5, whose last layer it taps. The block's tokens see each other even in the layer with a window."""
    target = save_target(folder / "target", "qwen3_5_text", **FAMILIES["qwen3_5_text"])
    dflash_config = {"target_layer_ids": [0, 3], "block_size": 8}
    return _save_dflash(folder, target, _dflash_layers([SLIDING, FULL], sliding_window), dflash_config, is_causal=False)


def save_speculators_dflash(folder, is_causal=True):
    """Its layer ids name the layers whose inputs are tapped. By default the window makes a layer causal."""
    target = save_target(folder / "target", "qwen3", head_dim=20)
    layers = _dflash_layers([FULL, SLIDING], 13)
    fields = {"aux_hidden_state_layer_ids": [1, 4, 6], "block_size": 8, "mask_token_id": MASK_TOKEN_ID}
    fields |= {"draft_vocab_size": DRAFT_VOCAB, "sliding_window_non_causal": not is_causal, "sample_from_anchor": False}
    config = _speculators_config("dflash", "DFlashDraftModel", target, layers, **fields)
    return _settings(target, _save_head(folder / "head", config, _dflash_tensors(layers, 3) | _reduced_vocabulary()))


def save_assistant(folder, is_small=False):
    """For Gemma 4's large forms, whose global keys are their values, or with centroids for E2B and E4B."""
    if is_small:
        keys = {"attention_k_eq_v": False, "num_global_key_value_heads": None}
        form = GEMMA4_SMALL | {"vocab_size_per_layer_input": VOCAB}
    else:
        keys = {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
        form = {}
    # Two layers of each type have keys, so that reading the wrong one shows.
    layer_types = [SLIDING, FULL] * (3 if is_small else 2)
    target = save_target(folder / "target", "gemma4_text", **GEMMA4 | keys | form | {"layer_types": layer_types})

    width, intermediate_size, num_heads, num_centroids = 40, 56, 4, 12
    text = _target_config(GEMMA4 | keys | {"layer_types": [SLIDING, SLIDING, FULL]}) | {
        "model_type": "gemma4_text",
        "hidden_size": width,
        "intermediate_size": intermediate_size,
        "num_attention_heads": num_heads,
        "num_kv_shared_layers": 3,
        "vocab_size_per_layer_input": 0,
        "final_logit_softcapping": None,
        "tie_word_embeddings": True,
    }
    config = {
        "architectures": ["Gemma4AssistantForCausalLM"],
        "model_type": "gemma4_assistant",
        "text_config": text,
        "backbone_hidden_size": HIDDEN,
        "use_ordered_embeddings": is_small,
        "num_centroids": num_centroids,
        "centroid_intermediate_top_k": 5,
        "tie_word_embeddings": True,
        "dtype": "bfloat16",
    }
    shapes = {
        "model.embed_tokens.weight": (VOCAB, width),
        "model.norm.weight": (width,),
        "pre_projection.weight": (width, 2 * HIDDEN),
        "post_projection.weight": (HIDDEN, width),
    }
    for index, layer_type in enumerate(text["layer_types"]):
        layer = f"model.layers.{index}"
        head_dim = text["global_head_dim" if layer_type == FULL else "head_dim"]
        for norm in ("input", "post_attention", "pre_feedforward", "post_feedforward"):
            shapes[f"{layer}.{norm}_layernorm.weight"] = (width,)
        shapes |= _mlp_shapes(f"{layer}.mlp", width, intermediate_size) | {
            f"{layer}.layer_scalar": (1,),
            f"{layer}.self_attn.q_proj.weight": (num_heads * head_dim, width),
            f"{layer}.self_attn.q_norm.weight": (head_dim,),
            f"{layer}.self_attn.o_proj.weight": (width, num_heads * head_dim),
        }
    tensors = _random_tensors(shapes)
    if is_small:
        tensors |= _random_tensors({"masked_embedding.centroids.weight": (num_centroids, width)})
        tensors["masked_embedding.token_ordering"] = torch.tensor(_generator("ordering").permutation(VOCAB))
    return _settings(target, _save_head(folder / "head", config, tensors))


def edit_tensors(folder, drop=(), **changes):
    """Removes the tensors in `drop` from a folder's one safetensors file, and then applies `changes`."""
    path = folder / "model.safetensors"
    kept = {name: tensor.clone() for name, tensor in load_file(path).items() if name not in drop}
    save_file(kept | changes, path, {"format": "pt"})


# A name starts with that of its drafter. Each builder saves `target` in the folder, and all but MTP's save `head`.
HEADS = {
    "mtp": save_mtp,
    "mtp_moe": partial(save_mtp, is_moe=True),
    "eagle3": save_eagle3,
    "eagle3_speculators": partial(save_speculators_eagle3, norm_before_residual=True),
    "eagle3_two_layers": partial(
        save_speculators_eagle3,
        family="qwen3",
        num_layers=2,
        eagle_aux_hidden_state_layer_ids=[1, 3, 5, 6],
        fc_norm=True,
        norm_output=True,
    ),
    "eagle3_norm_before_fc": partial(save_speculators_eagle3, draft_vocab_size=VOCAB, norm_before_fc=True),
    "dflash": save_dflash,
    "dflash_sliding": save_dflash_sliding,
    "dflash_hybrid": save_dflash_hybrid,
    "dflash_bidirectional_window": partial(save_dflash_hybrid, sliding_window=13),
    "dflash_speculators": save_speculators_dflash,
    "dflash_speculators_bidirectional": partial(save_speculators_dflash, is_causal=False),
    "assistant": save_assistant,
    "assistant_centroids": partial(save_assistant, is_small=True),
}
