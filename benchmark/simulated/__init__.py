"""The real engine on a simulated H100: `python -m benchmark.simulated`."""
