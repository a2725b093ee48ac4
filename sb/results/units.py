"""Convert between the units in which people state speeds."""

from __future__ import annotations

_PREFIXES = {"": 1, "k": 1e3, "K": 1e3, "M": 1e6, "G": 1e9, "T": 1e12, "P": 1e15}
_BINARY = {"Ki": 2**10, "Mi": 2**20, "Gi": 2**30, "Ti": 2**40}
_FRACTIONS = {"n": 1e-9, "u": 1e-6, "µ": 1e-6, "μ": 1e-6, "m": 1e-3, "": 1}  # Unicode has two mus.
# For each quantity, its spellings and their sizes. Case matters, since it tells bits from bytes.
_SCALED: dict[str, dict[str, float]] = {
    "bytes": {
        **dict.fromkeys(("B/s", "B/sec", "Bps", "Byte/s", "Bytes/sec"), 1),
        **dict.fromkeys(("b/s", "b/sec", "bps", "bit/s", "bits/sec"), 1 / 8),
    },
    "flops": dict.fromkeys(("FLOPS", "FLOPs", "Flops", "flops", "FLOP/s", "flop/s"), 1),
    "operations": dict.fromkeys(("IOPS", "OPS", "OP/s"), 1),
}
UNITS: dict[str, tuple[str, float]] = {
    **{
        prefix + name: (quantity, factor * size)
        for quantity, names in _SCALED.items()
        for name, size in names.items()
        for prefix, factor in _PREFIXES.items()
    },
    **{f"{prefix}B/s": ("bytes", factor) for prefix, factor in _BINARY.items()},
    **{prefix + name: ("time", size) for prefix, size in _FRACTIONS.items() for name in ("s", "sec", "secs")},
    **{f"{prefix.lower()}flops": ("flops", _PREFIXES[prefix]) for prefix in "GTP"},
}


def converted(value: float, unit: str, wanted: str) -> float | None:
    """Return the value in the wanted unit, or None if the two are not units of one quantity."""
    (quantity, size), (other, other_size) = (UNITS.get(name, (name, 1)) for name in (unit, wanted))
    return float(f"{value * size / other_size:.12g}") if quantity == other else None
