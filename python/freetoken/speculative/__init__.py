"""Speculative decoding: proposing draft tokens, choosing how many are worth verifying, and verifying them.

`speculator.py` is the entry point, and `drafter.py` is the interface that a new drafter implements.
"""
