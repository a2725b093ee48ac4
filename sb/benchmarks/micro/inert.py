"""Parameters that SuperBench's configs may give, and that mean nothing to a benchmark written in torch."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Optional

from sb.benchmarks.params import option


@dataclass(frozen=True)
class ProgramParams:
    bin_dir: str = option("", "Has no effect: no program is started.")
    tolerant_fail: bool = option(False, "Has no effect: no program is started.")
    numa: Optional[int] = option(None, "Has no effect: ranks are bound next to their GPUs.")  # noqa: UP045


@dataclass(frozen=True)
class DistributedParams:
    distributed_impl: str = option("ddp", "Has no effect: it is always torch.distributed.")
    distributed_backend: str = option("nccl", "Has no effect: GPUs use NCCL or RCCL, and CPUs gloo.")
