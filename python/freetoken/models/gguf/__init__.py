"""GGUF, llama.cpp's format, which holds a model's config, tokenizer and weights in one file.

Nothing in this package imports torch, because the tokenizer process reads these files too.
"""
