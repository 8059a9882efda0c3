"""The back end for NVIDIA GPUs: Triton kernels, replayed as CUDA graphs.

Every kernel is batch-invariant: a row's result has the same bits whichever other rows are in the batch. So nothing is
autotuned, and a tile size may depend on the number of rows only where that cannot change the order of a sum.
"""
