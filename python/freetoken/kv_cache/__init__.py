"""Which sequence holds which page of the KV cache, and the prefix cache. It imports no torch."""
