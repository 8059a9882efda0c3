"""Guessing tokens, choosing how many guesses to pay for, and checking them."""
