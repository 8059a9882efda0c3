"""A real checkpoint that recites. Each piece of a script is a token, after which the model is sure of the next."""

from itertools import pairwise

import torch
from tokenizers.pre_tokenizers import ByteLevel
from transformers import GPT2Tokenizer, LlamaConfig, LlamaForCausalLM


def save_reciter(folder, scripts, chat_template):
    """`scripts` maps the last character of a prompt to the pieces of its reply, which must all differ."""
    spell = ByteLevel(add_prefix_space=False, use_regex=False).pre_tokenize_str
    chains = [[spell(piece)[0][0] for piece in (cue, *pieces)] + ["<|im_end|>"] for cue, pieces in scripts.items()]
    pieces = [*sorted(ByteLevel.alphabet()), *(piece for chain in chains for piece in chain[1:-1])]
    vocab = {piece: index for index, piece in enumerate([*pieces, "<|endoftext|>", "<|im_start|>", "<|im_end|>"])}
    assert len(vocab) == len(pieces) + 3
    tokenizer = GPT2Tokenizer(vocab=vocab, merges=[], eos_token="<|im_end|>", extra_special_tokens=["<|im_start|>"])
    tokenizer.chat_template = chat_template
    tokenizer.save_pretrained(folder)

    size = len(vocab) + len(vocab) % 2
    shape = {"hidden_size": size, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=size, eos_token_id=vocab["<|im_end|>"], **shape))
    with torch.no_grad():
        for name, weight in model.named_parameters():
            weight.fill_("norm" in name)
        model.model.embed_tokens.weight.copy_(torch.eye(size))
        model.lm_head.weight[vocab["<|im_end|>"]] = 1.5
        for before, after in (pair for chain in chains for pair in pairwise(chain)):
            model.lm_head.weight[vocab[after], vocab[before]] = 3
    model.save_pretrained(folder)
    return folder
