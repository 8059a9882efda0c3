"""Which sequence holds which page of the KV cache, and the prefix cache. It imports no torch."""

PAGE_SIZE = 16  # tokens in a page; the C++ kernels have the same constant
