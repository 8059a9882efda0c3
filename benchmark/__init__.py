"""Measurements. Run each as `python -m benchmark.NAME --help` from the repository root."""
