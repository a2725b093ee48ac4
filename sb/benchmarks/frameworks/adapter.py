"""What a framework supplies: its device, a dozen operators, and a training step.

Tensors also add, multiply, divide, `@` and slice as numpy's do. Formats go by numpy's names.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Literal, Protocol

from sb.benchmarks.models.optimisers import Optimiser

Tensor = Any
Loss = Callable[[Tensor, Tensor], Tensor]
"""From a batch's inputs and its classes to one number."""

BATCH_NORM_MOMENTUM = 0.1  # the share of a batch in the running statistics
BATCH_NORM_EPSILON = 1e-5
LAYER_NORM_EPSILON = 1e-12


class Adapter(Protocol):
    """Creating one imports its framework."""

    version: str

    def count_gpus(self) -> int: ...

    def use_gpu(self, index: int) -> str:
        """Returns its model."""

    def use_cpu(self, threads: int) -> None: ...

    def synchronize(self) -> None: ...

    def tensor(self, array: Any) -> Tensor:
        """On the device. Images and kernels come with their channels first, and may be laid out anew."""

    def weight(self, array: Any, *, trained: bool) -> Tensor: ...

    def cast(self, x: Tensor, dtype: str) -> Tensor: ...

    def reshape(self, x: Tensor, shape: Sequence[int]) -> Tensor: ...

    def transpose(self, x: Tensor, axes: Sequence[int]) -> Tensor: ...

    def activate(self, x: Tensor, function: Literal["relu", "gelu", "tanh", "softmax"]) -> Tensor: ...

    def dropout(self, x: Tensor, rate: float) -> Tensor: ...

    def embed(self, table: Tensor, ids: Tensor) -> Tensor: ...

    def convolve(self, x: Tensor, kernel: Tensor, stride: int, padding: int) -> Tensor: ...

    def max_pool(self, x: Tensor) -> Tensor:
        """3 x 3, with stride 2 and padding 1."""

    def mean_pool(self, x: Tensor) -> Tensor:
        """To one value for each image and channel."""

    def batch_norm(self, x: Tensor, scale: Tensor, shift: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
        """By the batch's own statistics, with which it updates the running ones."""

    def layer_norm(self, x: Tensor, scale: Tensor, shift: Tensor) -> Tensor: ...

    def cross_entropy(self, logits: Tensor, classes: Tensor) -> Tensor: ...

    def trainer(self, loss: Loss, weights: Sequence[Tensor], optimiser: Optimiser, loss_scale: float) -> Loss:
        """Turns a loss into a step that also updates the weights.

        The loss is multiplied by `loss_scale` and its gradients divided by it, so that fp16 keeps small ones.
        """
