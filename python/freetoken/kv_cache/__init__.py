"""Bookkeeping for the paged KV cache and the prefix cache. The tensors are the engine's: nothing here imports torch."""

PAGE_SIZE = 16  # tokens in a page (vLLM's block size); the C++ kernels have the same constant
# With recurrent layers, a draft token takes a row in a ring for each sequence, which is a megabyte in a large model.
MAX_RECURRENT_DRAFT_TOKENS = 15
