"""Scheduling policy over plain data: which tokens each step computes, and in which pages.

Only `__main__`, which is the process that also runs the engine, imports torch.
"""
