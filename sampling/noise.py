"""Seeds, and the keys of the sampling noise.

A token's noise is keyed on a stream, on the hash of every token before it and on the token's id.
The parts of a stream are hashed together, never added, so (seed, index + 1) and (seed + 1, index)
are unrelated.
"""

from hashlib import blake2b


def stream_key(seed: int, sample_index: int) -> int:
    """The stream of one sample, as a signed 64-bit integer."""
    return _digest(f"sample {seed} {sample_index}")


def nth_seed(engine_seed: int, index: int) -> int:
    """The seed of an engine's `index`-th unseeded request. 53 bits, so that it survives JSON."""
    return _digest(f"request {engine_seed} {index}") % 2**53


def _digest(text: str) -> int:
    return int.from_bytes(blake2b(text.encode(), digest_size=8).digest(), "little", signed=True)
