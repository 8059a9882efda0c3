"""Loading a checkpoint, and the decoder that runs it.

config.json -> hf_config.py -> families/ -> ModelConfig --+
                                                          +-> layers/ -> Decoder
*.safetensors -> checkpoint.py -> weights.py -------------+

`loading.ModelSource` is the entry point. This file imports nothing, so that a process without torch can use
hf_config.py.
"""
