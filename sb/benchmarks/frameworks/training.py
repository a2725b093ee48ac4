"""`FRAMEWORK-MODEL`: one loop checks, times and rates each model in each framework."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, make_dataclass, replace
from functools import cache, partial
from itertools import cycle
from typing import Any, Literal

from sb.benchmarks.context import Context
from sb.benchmarks.failures import NotApplicable
from sb.benchmarks.frameworks import networks
from sb.benchmarks.frameworks.adapter import Adapter, Loss, Optimiser, Tensor
from sb.benchmarks.frameworks.device import open_device
from sb.benchmarks.frameworks.networks import Layers, Network
from sb.benchmarks.frameworks.with_mindspore import MindSpore
from sb.benchmarks.frameworks.with_paddle import Paddle
from sb.benchmarks.frameworks.with_tensorflow import TensorFlow
from sb.benchmarks.metric import Metric
from sb.benchmarks.models.catalogue import ARCHITECTURES
from sb.benchmarks.models.encoders import BERT
from sb.benchmarks.models.model import Architecture
from sb.benchmarks.models.steps import (
    StepParams,
    Steps,
    check_learning,
    step_metrics,
    time_steps,
    utilisation,
)
from sb.benchmarks.models.vision import RESNET
from sb.benchmarks.params import option
from sb.benchmarks.registry import benchmark
from sb.benchmarks.support import Case, Cases
from sb.node.peaks import peak_of

ADAPTERS: dict[str, Callable[[], Adapter]] = {
    "tensorflow": TensorFlow,
    "paddle": Paddle,
    "mindspore": MindSpore,
}
NETWORKS: dict[Any, Callable[[Layers, Any], Network]] = {RESNET: networks.resnet, BERT: networks.bert}
_OPTIMISERS = {"sgd": Optimiser("sgd", 1e-3, 1e-4), "adamw": Optimiser("adamw", 1e-4, 1e-2)}
_CHECKED_SAMPLES = 4
_DROPOUT = 0.1
_NO_KERNEL = re.compile(
    r".*(No OpKernel was registered|kernel `\w+` is not registered|Select \w+ operator\[\w+\] fail).*"
)
_NO_MEMORY = re.compile(r".*(OOM when allocating|memory (isn't|is not|not) enough).*", re.IGNORECASE)


@dataclass(frozen=True)
class _Precision:
    name: str  # in metrics
    tolerance: float = 0  # of the loss beside float32's, as a fraction
    loss_scale: float = 1.0


_PRECISIONS = {
    "float32": _Precision("fp32"),
    "float16": _Precision("fp16", 0.05, 128.0),  # low, since no step is skipped for an overflow
    "bfloat16": _Precision("bf16", 0.1),
}


@dataclass(frozen=True)
class FrameworkParams(StepParams):
    precision: tuple[Literal["float32", "float16", "bfloat16"], ...] = option(
        ("float32", "float16"), "Number formats to measure.", cpu=("float32",), role="method"
    )
    model_action: tuple[Literal["train"], ...] = option(("train",), "Only training.", role="method")
    learning_rate: float = option(0, "0 is 1e-3 for SGD and 1e-4 for AdamW.", minimum=0, role="tunable")
    sample_count: int = option(
        1024, "Samples that the timed steps cycle through.", cpu=64, smoke=4, minimum=1, role="method"
    )
    exclude_copy_time: bool = option(False, "Start the clock once the batch is on the device.")
    deterministic_seed: int = option(42, "Seed of the weights and the data.", minimum=0)
    no_gpu: bool = option(False, "The same as device: cpu.", role="method")

    def __post_init__(self) -> None:
        if not self.precision:
            raise ValueError("precision: empty")
        getattr(super(), "__post_init__", lambda: None)()  # that of the model's sizes


def run_model(
    framework: str, architecture: Architecture, params: FrameworkParams, ctx: Context
) -> Iterator[Metric]:
    ops = ADAPTERS[framework]()
    ctx.device_description = open_device(framework, ops, ctx)
    notes, cases = {"framework": f"{framework} {ops.version}"}, Cases()
    for dtype in dict.fromkeys(params.precision):
        short = _PRECISIONS[dtype].name
        case = Case(f"{short}_train", architecture.name, f"{framework} {short} train")
        for metric in cases.run(case, partial(_train_plainly, ops, architecture, dtype, params, ctx)):
            yield replace(metric, notes={**notes, **(metric.notes or {})})
    cases.finish()


def _train_plainly(*arguments: Any) -> Iterator[Metric]:
    """Puts the frameworks' errors, which run to many lines, in the terms that `Cases` knows."""
    try:
        yield from _train(*arguments)
    except Exception as error:
        if lacking := _NO_KERNEL.search(str(error)):
            raise NotApplicable(lacking[0].strip()) from None
        if full := _NO_MEMORY.search(str(error)):
            raise MemoryError(full[0].strip()) from None
        raise


def _train(
    ops: Adapter, architecture: Architecture, dtype: str, params: FrameworkParams, ctx: Context
) -> Iterator[Metric]:
    import numpy

    precision, stem = _PRECISIONS[dtype], f"{_PRECISIONS[dtype].name}_train"
    layers = Layers(ops, numpy.random.default_rng(params.deterministic_seed))
    network = NETWORKS[architecture.family](layers, params)
    optimiser = _OPTIMISERS[architecture.family.optimiser]
    optimiser = replace(optimiser, rate=params.learning_rate or optimiser.rate)
    stepping = ops.trainer(layers.weights, optimiser, precision.loss_scale)

    def loss(dtype: str, dropout: float, inputs: Tensor, classes: Tensor) -> Tensor:
        layers.dtype, layers.dropout = dtype, dropout
        return ops.cross_entropy(layers.wide(network.forward(inputs)), classes)

    fixed = [ops.tensor(array) for array in network.sample(min(_CHECKED_SAMPLES, params.batch_size))]
    reference = float(loss("float32", 0, *fixed)) if precision.tolerance else None
    checked_step = stepping(partial(loss, dtype, 0))
    first, fallen = check_learning(stem, lambda: float(checked_step(*fixed)), ctx)
    if reference is not None:
        error = abs(first.value - reference) / abs(reference)
        ctx.verify(
            error <= precision.tolerance, f"the loss is {first.value:.6g}, and {reference:.6g} in fp32"
        )
        yield Metric(f"{stem}_loss_error", error, detail=True)
    yield from (first, fallen)
    yield Metric(f"{stem}_parameters", sum(math.prod(one.shape) for one in layers.weights), detail=True)
    steps = _time_training(ops, stepping(partial(loss, dtype, _DROPOUT)), network, params, ctx)
    yield from step_metrics(stem, steps, params.batch_size, network.tokens)
    peaks = peak_of((ctx.device_description or {}).get("model", "")).tflops
    peak = peaks.get("tf32", peaks.get("fp32")) if dtype == "float32" else peaks.get(precision.name)
    yield from utilisation(stem, 3 * network.flops * params.batch_size, steps, peak)


def _time_training(
    ops: Adapter, train: Loss, network: Network, params: FrameworkParams, ctx: Context
) -> Steps:
    coming = cycle(
        [network.sample(params.batch_size) for _ in range(0, params.sample_count, params.batch_size)]
    )
    batch: list[Tensor] = []
    loss: Tensor = None

    def fetch() -> None:
        batch[:] = map(ops.tensor, next(coming))
        ops.synchronize()

    def step() -> None:
        nonlocal loss
        loss = train(*(batch if params.exclude_copy_time else map(ops.tensor, next(coming))))
        ops.synchronize()

    steps = time_steps(step, params, ctx, before=fetch if params.exclude_copy_time else None)
    ctx.verify(math.isfinite(float(loss)), f"the loss is {float(loss)} after the timed steps")
    return steps


@cache
def _params_with(sizes: type) -> type:
    return make_dataclass(f"{sizes.__name__}Framework", [], bases=(FrameworkParams, sizes), frozen=True)


def _register(framework: str, architecture: Architecture) -> None:
    def measure(params: FrameworkParams, ctx: Context) -> Iterator[Metric]:
        return run_model(framework, architecture, params, ctx)

    size = f"{architecture.parameters / 1e6:,.0f}M parameters"
    measure.__doc__ = (
        f"Trains {architecture.name} ({architecture.domain}, {size}) in {ADAPTERS[framework].__name__}."
    )
    measure.__annotations__["params"] = _params_with(architecture.family.sizes)
    benchmark(
        f"{framework}-{architecture.name}",
        timeout=lambda params: (3600 + params.duration) * len(params.precision),
        modes=["local"],
        presets=architecture.presets,
    )(measure)


for _framework in ADAPTERS:
    for _architecture in ARCHITECTURES.values():
        if _architecture.family in NETWORKS:
            _register(_framework, _architecture)
