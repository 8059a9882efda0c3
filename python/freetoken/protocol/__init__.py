"""The APIs' request bodies and replies, free of HTTP. The server and `LLM` both use them."""
