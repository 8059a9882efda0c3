"""The decoder, its checkpoint, and running it over a paged KV cache."""
