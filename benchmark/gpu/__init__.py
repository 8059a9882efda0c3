"""The whole check of the GPU back end: `python -m benchmark.gpu`."""
