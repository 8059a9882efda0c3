"""Generating without a server: its parts, called in turn within one process."""
