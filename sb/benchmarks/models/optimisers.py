"""How models learn, in every framework."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

MOMENTUM = 0.9
# Of the learning rate. Timed steps do all the work but hardly learn: divergence would fail a sound device.
CREEP = 0.01


@dataclass(frozen=True)
class Optimiser:
    kind: Literal["sgd", "adamw"]  # sgd has Nesterov momentum
    rate: float
    decay: float

    @property
    def copies(self) -> int:
        """Of each weight in memory: itself, its gradient and the optimiser's moments."""
        return 3 if self.kind == "sgd" else 4


SGD = Optimiser("sgd", 1e-3, 1e-4)
ADAMW = Optimiser("adamw", 1e-4, 1e-2)
