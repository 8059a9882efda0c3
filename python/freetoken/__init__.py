"""An LLM server whose speculative decoding is fast, on by default, and never changes the answer."""

__version__ = "0.1.0"
