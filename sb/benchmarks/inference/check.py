"""Holds an engine's output against eager PyTorch in float32.

No fixed tolerance fits random weights: one network amplifies rounding a hundred times more than another. So
the reference runs a second time with the format's rounding imitated, which shows what rounding can explain.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from sb.benchmarks.failures import BenchmarkError, WrongData
from sb.benchmarks.inference.engine import Network, Precision, Run

# float32 is given fewer bits than it has: Winograd's and other fast algorithms lose some.
_BITS = {"float32": 16, "tf32": 11, "float16": 11, "bfloat16": 8}
_LEAST_LIMIT = {"float32": 1e-3, "tf32": 1e-2, "float16": 1e-2, "bfloat16": 5e-2, "int8": 1e-1}
# The imitation rounds only what is multiplied. In int8 so does an engine; in other formats it rounds all.
_MARGIN, _INT8_MARGIN = 8, 4
_ROUTED_LIMIT = 1.2  # Rounding may send a token to another expert. An unrelated output is off by 1.41.
_ENOUGH_NUMBERS = 64  # With fewer, chance decides the size of an error.
_PRODUCTS = {"linear", "addmm", "matmul", "bmm", "conv1d", "conv2d", "lstm", "scaled_dot_product_attention"}


@dataclass(frozen=True)
class Agreement:
    """Root mean squares in the worst sample, as fractions of the reference's in all samples."""

    error: float
    limit: float


@dataclass
class _Squares:
    """For one output, the mean squares of each sample."""

    exact: list[float]
    error: list[float]
    rounding: list[float]


def check(network: Network, run: Run, refill: Callable[[], None], *, by_sample: bool) -> Agreement:
    """`refill` puts new values in the inputs. The reference takes less memory if it may go `by_sample`."""
    squares: dict[int, _Squares] = {}
    compared, called = 0, set[str]()
    while compared < _ENOUGH_NUMBERS:
        refill()
        outputs = run()
        parts = [slice(at, at + 1) for at in range(len(network.inputs[0]))] if by_sample else [slice(None)]
        for part in parts:
            inputs = [tensor[part] for tensor in network.inputs]
            with tensor_cores(False):
                exact = _in_float32(network.module, inputs, None, called)
                rounded = _in_float32(network.module, inputs, network.precision, called)
            for index, output in enumerate(_matched(outputs, exact, len(parts), part)):
                seen = squares.setdefault(index, _Squares([], [], []))
                seen.exact += _mean_squares(exact[index])
                seen.error += _mean_squares(output - exact[index])
                seen.rounding += _mean_squares(rounded[index] - exact[index])
            compared += exact[0].numel()
    is_routed = "topk" in called and network.precision != "float32"
    least = _ROUTED_LIMIT if is_routed else _LEAST_LIMIT[network.precision]
    margin = _INT8_MARGIN if network.precision == "int8" else _MARGIN
    agreements = [_agreement(seen, least, margin) for seen in squares.values()]
    worst = max(agreements, key=lambda agreement: agreement.error / agreement.limit)
    if worst.error > worst.limit:
        how = f"by {worst.error:.2%}, and rounding explains {worst.limit:.2%}"
        how = how if math.isfinite(worst.error) else "by values that are not finite"
        raise WrongData(f"the output differs from eager PyTorch's in float32 {how}")
    return worst


def _agreement(seen: _Squares, least: float, margin: float) -> Agreement:
    typical = sum(seen.exact) / len(seen.exact)
    if not 0 < typical < math.inf:
        raise BenchmarkError("the float32 reference is all zeros or not finite, so nothing can be checked")
    error = math.sqrt(max(seen.error) / typical) if math.isfinite(sum(seen.error)) else math.inf
    return Agreement(error, max(least, margin * math.sqrt(max(seen.rounding) / typical)))


def _matched(outputs: Any, exact: Sequence[Any], parts: int, part: slice) -> Iterator[Any]:
    """An engine's outputs may be arrays on the host, and flat."""
    import torch

    if not isinstance(outputs, (list, tuple)) or len(outputs) != len(exact):
        raise BenchmarkError(f"the engine must return a list of the module's outputs, which are {len(exact)}")
    for output, reference in zip(map(torch.as_tensor, outputs), exact):
        if output.numel() != parts * reference.numel():
            raise BenchmarkError(
                f"the engine returned {output.numel()} numbers for {parts * reference.numel()}"
            )
        yield output.reshape(-1, *reference.shape[1:])[part].to(reference.device, torch.float32)


def _mean_squares(tensor: Any) -> list[float]:
    return list(tensor.float().reshape(len(tensor), -1).square().mean(dim=1).tolist())


def _in_float32(module: Any, inputs: Sequence[Any], imitated: Precision | None, called: set[str]) -> Any:
    """Each operand is widened as it is used, so that a large model needs no second copy of its weights."""
    import torch
    from torch.utils._pytree import tree_map_only

    def operand(tensor: Any, is_rounded: bool) -> Any:
        if not tensor.is_floating_point():
            return tensor
        wide = tensor.float() if tensor.element_size() < 4 else tensor
        return _rounded(wide, imitated) if imitated and is_rounded and wide.dim() > 1 else wide

    class Widening(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
        def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
            name = getattr(function, "__name__", "")
            called.add(name)
            # Attention's fourth operand is a mask, whose infinities cannot be rounded.
            rounded = 3 if name in _PRODUCTS else 0
            first = tree_map_only(torch.Tensor, lambda tensor: operand(tensor, True), args[:rounded])
            rest, named = tree_map_only(
                torch.Tensor, lambda tensor: operand(tensor, False), (args[rounded:], kwargs or {})
            )
            return function(*first, *rest, **named)

    with Widening():
        return [output.float() for output in module(*inputs)]


def _rounded(tensor: Any, precision: Precision) -> Any:
    import torch

    if precision == "int8":
        step = tensor.abs().max().clamp(min=1e-30) / 127
        return (tensor / step).round_().mul_(step)
    dropped = 24 - _BITS[precision]
    bits = tensor.float().contiguous().view(torch.int32)
    return ((bits + (1 << (dropped - 1))) & -(1 << dropped)).view(torch.float32)


@contextmanager
def tensor_cores(for_float32: bool) -> Iterator[None]:
    """Whether float32 products may be computed in TF32, as cuDNN's are by default."""
    from torch.backends import cuda, cudnn

    before = cuda.matmul.allow_tf32, cudnn.allow_tf32
    cuda.matmul.allow_tf32 = cudnn.allow_tf32 = for_float32
    try:
        yield
    finally:
        cuda.matmul.allow_tf32, cudnn.allow_tf32 = before
