"""Wrong bits that no error reports: the benchmarks that look for them, and the vote."""

import itertools
import zlib

import pytest
import torch

from sb.verdict.events.corruption import count_votes, vote
from tests.support.harness import measure


def digests(done):
    return {name: value["notes"]["digests"] for name, value in done.ok().metrics.items()}


def flipping(monkeypatch, when):
    """The lowest bit of one number of an attention's result."""
    attention, calls = torch.nn.functional.scaled_dot_product_attention, itertools.count()

    def faulty(*arguments, **options):
        result = attention(*arguments, **options).contiguous()
        result.view(torch.uint8)[0, 0, 5, 0] ^= int(when(next(calls)))
        return result

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", faulty)


@pytest.mark.parametrize(
    ("when", "reason"),
    [(lambda _: True, "differs from the one that 3 other"), (lambda call: call == 1, "different results")],
)
def test_one_flipped_bit_outvotes_a_device(monkeypatch, when, reason):
    runs = {node: measure("digest") for node in "abc"}
    flipping(monkeypatch, when)
    runs["d"] = measure("digest")
    assert digests(runs["a"]) == digests(runs["b"]) != digests(runs["d"])
    findings, notes = count_votes(
        vote(node, name, None, None, **value["notes"])
        for node, done in runs.items()
        for name, value in done.metrics.items()
    )
    assert ([(node, one.severity) for node, one in findings], notes) == ([("d", "reject")], [])
    assert reason in findings[0][1].reason


def test_a_fault_that_all_would_share_fails_the_known_answer(monkeypatch):
    product = torch.Tensor.__matmul__

    def faulty(left, right):
        result = product(left, right)
        result.view(-1)[3] += result.dtype == torch.float32
        return result

    monkeypatch.setattr(torch.Tensor, "__matmul__", faulty)
    assert measure("digest").outcome.cause == "wrong-data"


@pytest.mark.parametrize(
    ("votes", "states", "note"),
    [
        (["x", "y"], ["incomplete"] * 2, "Too few"),
        (["x", "x", "y", "y"], ["incomplete"] * 4, ""),
        (["x", "x"], [], "Too few"),
        (["a b", "c d", "e f", "g"], [], "prove nothing"),
        (["x a", "x b", "x c", "x d", "x", "x", "x"], ["incomplete"] * 4, ""),
        (["a b"], ["incomplete"], "Too few"),
    ],
)
def test_without_a_majority_nobody_is_rejected(votes, states, note):
    findings, notes = count_votes(vote("n", "gemm", gpu, gpu, bits, "") for gpu, bits in enumerate(votes))
    assert [finding.severity for _, finding in findings] == states
    assert note in "".join(notes)


def test_other_software_is_another_vote():
    cast = [vote(f"n{n}", "gemm", 0, 0, f"bits{n // 3}", f"torch {n // 3}") for n in range(7)]
    findings, notes = count_votes(cast)
    assert (findings, notes[0].endswith("of n6.")) == ([], True)


def test_a_cpu_burn_names_the_core_that_computed_wrongly(monkeypatch):
    assert measure("cpu-burn").ok()["sustained_rate"] > 0
    expand, calls = zlib.decompress, itertools.count()
    monkeypatch.setattr(zlib, "decompress", lambda data: expand(data)[: -1 if next(calls) == 0 else None])
    outcome = measure("cpu-burn", threads=1).outcome
    assert (outcome.cause, outcome.reason.endswith("computed 1 wrong result")) == ("wrong-data", True)
