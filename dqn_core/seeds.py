"""Independent random streams from one seed."""

import hashlib


def derive_seed(seed: int, *purpose: str | int) -> int:
    """A 63-bit seed that depends on `seed` and `purpose` alone, so no stream can disturb another."""
    digest = hashlib.blake2b(repr((seed, *purpose)).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


def fresh_seed(seed: int = 0) -> int:
    """A seed for episodes that no run trains or evaluates on, so that they cannot have chosen its best checkpoint."""
    return derive_seed(seed, "fresh episodes")
