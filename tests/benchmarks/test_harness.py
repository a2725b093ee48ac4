from dataclasses import dataclass

import pytest

from sb import Context, Metric, NotApplicable, benchmark, option
from sb.benchmarks.definition import params
from sb.benchmarks.definition.params import Common
from sb.benchmarks.distributed.team import Alone, Place
from sb.benchmarks.harness.program_output import CappedOutput
from sb.benchmarks.harness.reduction import Reducer
from sb.benchmarks.harness.task import Task, run_task
from sb.plan.entries import read_entry


@dataclass(frozen=True)
class Params:
    size: int = option(1000, "", cpu=100, smoke=10)


def run(body, smoke=False, **parameters):
    @benchmark("trial")
    def trial(params: Params, ctx: Context):
        return body(ctx)

    values = []
    outcome = run_task(Task("trial", "sb", parameters, smoke), Place(["n"]), Alone(), values.append)
    return outcome, values


def throw(error):
    raise error


@pytest.mark.parametrize(
    ("body", "status", "cause", "reason"),
    [
        (lambda ctx: ctx.verify(False, "it differs"), "failed", "wrong-data", "it differs"),
        (lambda ctx: 1 / 0, "failed", "unknown", "ZeroDivisionError"),
        (lambda ctx: throw(SystemExit(0)), "failed", "unknown", "SystemExit"),
        (lambda ctx: __import__("absent_library"), "failed", "setup", "absent_library is not installed"),
        (
            lambda ctx: throw(RuntimeError("CUDA out of memory. Tried")),
            "failed",
            "setup",
            "too little memory",
        ),
        (lambda ctx: throw(RuntimeError("CUDA error: uncorrectable ECC error")), "failed", "hardware", "ECC"),
        (lambda ctx: throw(RuntimeError("an illegal memory access")), "failed", "unknown", "illegal"),
        (lambda ctx: throw(NotApplicable("one GPU")), "skipped", None, "one GPU"),
        (
            lambda ctx: [Metric("x", float("nan"))],
            "failed",
            "unknown",
            "x is nan, which is not a valid result",
        ),
        (lambda ctx: [Metric("x", 1), Metric("x", 2)], "failed", "unknown", "already taken"),
        (lambda ctx: [Metric("x", 1, samples=2.5)], "failed", "unknown", "samples must be of type int"),
        (lambda ctx: [Metric("x", 1, unit=None)], "failed", "unknown", "unit must be of type str"),
        (lambda ctx: [("x", 1)], "failed", "unknown", "yields Metric objects"),
    ],
)
def test_a_failure_has_its_cause(body, status, cause, reason):
    outcome, _ = run(body)
    assert (outcome.status, outcome.cause) == (status, cause)
    assert reason in outcome.reason


def test_a_rehearsal_skips_what_is_absent_but_not_what_is_wrong():
    assert run(lambda ctx: __import__("absent_library"), smoke=True)[0].status == "skipped"
    assert run(lambda ctx: ctx.verify(False, "no"), smoke=True)[0].status == "failed"


def test_each_repeat_gives_its_own_values():
    _, values = run(lambda ctx: [Metric("x", 1)], run_count=3)
    assert [value["repeat"] for value in values] == [0, 1, 2]


@pytest.mark.parametrize(
    ("given", "options", "size"),
    [
        ({}, {}, 1000),
        ({}, {"on_cpu": True}, 100),
        ({"size": 500}, {"on_cpu": True}, 500),
        ({"size": 500}, {"smoke": True}, 10),
        ({"size": 5}, {"smoke": True}, 5),
    ],
)
def test_which_default_applies(given, options, size):
    assert params.build(Params, given, **options).size == size


def test_a_rank_keeps_up_its_load_while_it_waits_before_and_after_timing():
    events = []

    class Late(Alone):
        def arrive(self, value):
            events.append("arrive")
            self.polls = 0

        def everyone(self, *, wait):
            self.polls += 1
            events.append("met" if self.polls > 2 else "waiting")
            return [None] if self.polls > 2 else None

    def work():
        if events[-1:] != ["work"]:
            events.append("work")

    Context(Common(device="cpu"), Place(["n"]), Late(), smoke=True).measure(work)
    assert events == ["work", "arrive", "waiting", "work", "waiting", "work", "met"] * 2


def test_a_reduced_value_needs_every_rank():
    reducer = Reducer(3)
    added = [
        reducer.add(rank, {"metric": "t", "repeat": None, "reduce": "max", "value": v})
        for rank, v in enumerate([1, 9, 2])
    ]
    assert added == [None, None, {"metric": "t", "repeat": None, "value": 9, "rank": None}]


def test_capped_output_keeps_whole_lines_from_both_ends():
    capped = CappedOutput(10)
    head = b"".join(capped.add(b"v=%d\n" % number) for number in range(100, 200))
    assert head + capped.rest() == b"v=100\n\n[sb: 588 bytes left out]\nv=199\n"


@pytest.mark.parametrize("name", ["mem-bw", "gemm-flops", "nccl-bw", "cpu-hpl", "cudnn-function"])
def test_the_parameters_that_all_of_superbenchs_programs_take(name):
    problems, given = [], {"bin_dir": "/opt", "tolerant_fail": True, "numa": 1, "log_flushing": True}
    read_entry(name, {"parameters": given}, (), problems, launching=False)
    assert problems == []
