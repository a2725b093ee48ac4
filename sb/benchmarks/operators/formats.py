"""Number formats, under the names that metrics and data sheets give them."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from sb.benchmarks.context import Context
from sb.benchmarks.device import has_tf32
from sb.benchmarks.failures import NotApplicable
from sb.benchmarks.micro.reference import TOLERANCES

_FLOATS = {"fp32": "float32", "tf32": "float32", "fp16": "float16", "bf16": "bfloat16"}


def torch_dtype(dtype: str) -> Any:
    import torch

    return getattr(torch, _FLOATS.get(dtype, dtype))


def tolerance_of(dtype: str) -> float:
    """Whole numbers have none."""
    return TOLERANCES.get(dtype) or TOLERANCES.get(_FLOATS.get(dtype, ""), 0)


@contextmanager
def computing_in(dtype: str, ctx: Context) -> Iterator[None]:
    """TF32 only by that name, and 16-bit products summed in 32 bits, whatever torch's defaults are."""
    import torch

    if dtype == "tf32" and not has_tf32(ctx.device):
        raise NotApplicable("this device has no TF32")
    matmul = torch.backends.cuda.matmul
    switches = [
        (matmul, "allow_tf32", dtype == "tf32"),
        (torch.backends.cudnn, "allow_tf32", dtype == "tf32"),
        (matmul, "allow_fp16_reduced_precision_reduction", False),
        (matmul, "allow_bf16_reduced_precision_reduction", False),
    ]
    before = [(owner, name, getattr(owner, name)) for owner, name, _ in switches]
    for switch in switches:
        setattr(*switch)
    try:
        yield
    finally:  # `sb exec` runs the next benchmark in this process.
        for switch in before:
            setattr(*switch)
