"""The kinds of block that a decoder layer is made of, one to a file. `base.py` has their interface."""
