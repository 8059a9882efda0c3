"""The APIs' request and response formats, free of HTTP. Both the server and `LLM` use them.

Each generation API is one file with a subclass of `base.GenerationRequest`, which `registry.py` lists.
"""
