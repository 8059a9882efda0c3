"""The back end for NVIDIA GPUs: Triton kernels, replayed as CUDA graphs.

Nothing is autotuned. A tile's size may depend on the number of rows only where it cannot change the order of a sum.
"""
