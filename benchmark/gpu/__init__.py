"""Tests and benchmarks of the GPU back end, in one command: `python -m benchmark.gpu`."""
