"""A real checkpoint with scripted replies. It is a bigram model: each token of a script predicts the next."""

from itertools import pairwise

import torch
from tokenizers.pre_tokenizers import ByteLevel
from transformers import GPT2Tokenizer, LlamaConfig, LlamaForCausalLM


def save_scripted_model(folder, scripts, chat_template):
    """`scripts` maps the last character of a prompt to the text of each token of its reply. No text may repeat."""
    chains = []
    for last_char, reply in scripts.items():
        chains.append([_byte_level_token(text) for text in (last_char, *reply)] + ["<|im_end|>"])
    reply_tokens = [token for chain in chains for token in chain[1:-1]]
    tokens = [*sorted(ByteLevel.alphabet()), *reply_tokens, "<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    vocab = {token: index for index, token in enumerate(tokens)}
    assert len(vocab) == len(tokens), "a token occurs twice"
    tokenizer = GPT2Tokenizer(vocab=vocab, merges=[], eos_token="<|im_end|>", extra_special_tokens=["<|im_start|>"])
    tokenizer.chat_template = chat_template
    tokenizer.save_pretrained(folder)

    size = len(vocab) + len(vocab) % 2  # RoPE needs an even head size
    shape = {"hidden_size": size, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=size, eos_token_id=vocab["<|im_end|>"], **shape))
    with torch.no_grad():
        # The layer adds nothing and the embedding is one-hot, so lm_head[next, previous] decides the next token.
        for name, weight in model.named_parameters():
            weight.fill_(1 if "norm" in name else 0)
        model.model.embed_tokens.weight.copy_(torch.eye(size))
        model.lm_head.weight[vocab["<|im_end|>"]] = 1.5  # after any token that is in no script
        for chain in chains:
            for previous_token, next_token in pairwise(chain):
                model.lm_head.weight[vocab[next_token], vocab[previous_token]] = 3
    model.save_pretrained(folder)
    return folder


def _byte_level_token(text):
    [(token, _)] = ByteLevel(add_prefix_space=False, use_regex=False).pre_tokenize_str(text)
    return token
