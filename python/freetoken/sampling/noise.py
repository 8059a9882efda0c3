"""Counter-based noise for sampling: output token i gets the same noise however it is reached."""

import hashlib


def noise_key(seed: int, output_index: int) -> int:
    """64 bits from which the kernels derive one Gumbel variate for each token id."""
    return int.from_bytes(hashlib.blake2b(f"{seed} {output_index}".encode(), digest_size=8).digest())
