"""A benchmark gets a `Context`: its device, its place among the ranks, and the methods that measure."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Any

from sb.benchmarks.definition.extensions import Accelerator, extensions
from sb.benchmarks.definition.params import Common
from sb.benchmarks.devices import torch_device
from sb.benchmarks.distributed.team import Place, Team
from sb.benchmarks.harness import timing
from sb.benchmarks.harness.failures import WrongData
from sb.benchmarks.harness.timing import Batch, Rule, Timing
from sb.node.peaks import Peak, peak_of


class Context:
    def __init__(self, common: Common, place: Place, team: Team, *, smoke: bool = False) -> None:
        self.place = place
        self.smoke = smoke
        self.common = common
        describe = extensions("accelerator").get(common.device)
        self.accelerator: Accelerator | None = describe() if describe else None
        self.on_gpu = not self.accelerator and torch_device.wants_gpu(
            common.device, smoke=smoke
        )  # A GPU here is a CUDA or ROCm device.
        self.on_cpu = not (self.accelerator or self.on_gpu)
        self.device_description: dict[str, Any] | None = None
        self.notes: dict[str, str] = {}  # These are added to every later metric.
        self._device: Any = None
        self._team = team

    @property
    def device(self) -> Any:
        """Return this rank's `torch.device`. torch is imported on first use."""
        if self._device is None:
            if self.accelerator:
                self._device = torch_device.open_accelerator(self.accelerator, self.place.local_rank)
            elif self.on_gpu:
                self._device = torch_device.open_gpu(self.place.local_rank)
            else:
                self._device = torch_device.open_cpu(self.common.threads, self.place.ranks_per_node)
            self.device_description = (
                {"kind": self.common.device, "model": self.accelerator.model, "index": self.place.local_rank}
                if self.accelerator
                else torch_device.describe(self._device)
            )
        return self._device

    @cached_property
    def synchronize(self) -> Callable[[], None]:
        """Return a function that waits until the device has finished all queued work."""
        return torch_device.synchronizer(self.device)

    @cached_property
    def peak(self) -> Peak:
        """Return the peak figures of the device's data sheet. A CPU or an unknown model has none."""
        if self.accelerator:
            return Peak(self.accelerator.peak_tflops, self.accelerator.peak_gb_per_s)
        return peak_of(torch_device.describe(self.device).get("model", ""))

    def watts(self) -> float | None:
        """Return the device's current power draw, if it is available."""
        if self.accelerator:
            return self.accelerator.watts(self.place.local_rank) if self.accelerator.watts else None
        return torch_device.gpu_watts(self._device) if self.on_gpu and self._device is not None else None

    def measure(
        self,
        work: Callable[[], object],
        *,
        warmup: int | None = None,
        steps: int | None = None,
        seconds: float | None = None,
        soak: float = 0,
        slowest: Callable[[float], float] | None = None,
    ) -> Timing:
        """Time `work` while the other ranks run theirs.

        It is called at least `warmup` times untimed, then for `soak` seconds to heat a GPU, then at most
        `steps` times and for at most `seconds`. For work that all ranks do jointly, `slowest` takes this
        rank's time and returns the longest of any rank's; all then make the same number of calls.
        """
        uses_gpu = self.on_gpu and self._device is not None
        wait = self.synchronize if self.accelerator else None
        own = torch_device.event_timed(work) if uses_gpu else torch_device.host_timed(work, wait)
        soak = soak if uses_gpu else 0
        if slowest is None:
            return self.measure_batches(own, warmup=warmup, steps=steps, seconds=seconds, soak=soak)
        return self._timed(lambda calls: slowest(own(calls)), self._rule(warmup, steps, seconds), soak, False)

    def measure_batches(
        self,
        run: Batch,
        *,
        warmup: int | None = None,
        steps: int | None = None,
        seconds: float | None = None,
        soak: float = 0,
        together: bool = True,
    ) -> Timing:
        """Measure as `measure` does, for work that times itself: `run(calls)` returns its seconds."""
        return self._timed(run, self._rule(warmup, steps, seconds), soak, together)

    def sample(
        self,
        run: Batch,
        *,
        seconds: float | None = None,
        sample_seconds: float = Rule.sample_seconds,
        warmup_seconds: float = Rule.warmup_seconds,
    ) -> Timing:
        """Measure as `measure_batches` does, but without waiting for the other ranks."""
        rule = self._rule(None, None, seconds)
        if not self.smoke:
            rule = replace(rule, sample_seconds=sample_seconds, warmup_seconds=warmup_seconds)
        return self._timed(run, rule, 0, False)

    def verify(self, condition: object, complaint: str) -> None:
        """Fail as `wrong-data` unless the condition holds. Call it before yielding the speed."""
        if not condition:
            raise WrongData(complaint)

    def gather(self, value: Any = None) -> list[Any]:
        """Wait for all ranks and return each one's value: JSON data, or None for a rank that has ended."""
        self._team.arrive(value)
        return self._team.everyone(wait=True) or []

    def _timed(self, run: Batch, rule: Rule, soak: float, together: bool) -> Timing:
        calls = timing.warm_up(run, rule)
        if soak and not self.smoke:
            timing.soak(run, calls, soak)
        if together:
            self._barrier_under_load(run, calls)
        measured = timing.collect(run, calls, rule)
        if together:
            self._barrier_under_load(run, calls)
        if self.common.log_raw_data:
            print("seconds per call:", *(f"{sample:.6g}" for sample in measured.samples), flush=True)
        return measured

    def _barrier_under_load(self, run: Batch, calls: int) -> None:
        # Devices share power, cooling and buses, so an idle neighbour would make the others look faster.
        self._team.arrive(None)
        while self._team.everyone(wait=False) is None:
            run(calls)

    def _rule(self, warmup: int | None, steps: int | None, seconds: float | None) -> Rule:
        if self.smoke:
            return timing.SMOKE_RULE
        rule = Rule()
        return replace(
            rule,
            warmup_calls=rule.warmup_calls if warmup is None else warmup,
            max_calls=steps or rule.max_calls,
            max_seconds=self.common.duration or seconds or rule.max_seconds,
        )
