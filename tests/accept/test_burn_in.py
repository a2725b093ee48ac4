"""What a burn-in shows while the speeds change from slice to slice."""

from collections import Counter

import pytest

from tests.support.campaign import Cluster, name_of

BAD = name_of(4)


def burned_in(factor, hours=3):
    """`factor` gets the node, the GPU and the number of the slice, from 0."""
    slices = Counter()

    def script(check, nodes, job):
        if check.stage == "burn-in":
            for value in (one for one in job.values if one["better"]):
                value["value"] *= factor(nodes[0], value["rank"], slices[nodes])
            slices[nodes] += 1

    cluster = Cluster(8, seed=1, noise=0.3, only=["gemm-flops", "gpu-burn"], script=script)
    return cluster.accept(burn_in=hours * 3600)


@pytest.mark.parametrize("hours", [3, 8])
@pytest.mark.parametrize("warm", [1, 0.95, 0.93])
def test_gpus_that_all_warm_up_hide_no_slow_one(warm, hours):
    cluster = burned_in(
        lambda *where: (warm if where[2] else 1) * (0.87 if where[:2] == (BAD, 3) else 1), hours
    )
    assert (cluster.troubled, cluster.only_finding(BAD).part) == ({BAD: "reject"}, "GPU 3")


@pytest.mark.parametrize("hours", [3, 8])
def test_a_fleet_that_collapses_in_the_last_slice_is_one_finding(hours):
    cluster = burned_in(lambda node, gpu, number: 0.5 if number >= hours - 1 else 1, hours)
    ((nodes, finding),) = cluster.verdict.fabric
    assert (nodes, finding.part, finding.check) == (cluster.names, "all GPUs", "shared")
    assert cluster.troubled == dict.fromkeys(cluster.names, "incomplete")


def test_a_fleet_that_collapses_hides_no_gpu_that_loses_far_more():
    cluster = burned_in(lambda *where: 1 if where[2] < 2 else 0.2 if where[:2] == (BAD, 3) else 0.6)
    assert cluster.troubled == dict.fromkeys(cluster.names, "incomplete") | {BAD: "reject"}


def test_a_node_that_was_slow_for_one_whole_slice_has_one_warning():
    cluster = burned_in(lambda node, gpu, number: 0.3 if (node, number) == (BAD, 1) else 1)
    finding = cluster.only_finding(BAD)
    assert (cluster.troubled, finding.part) == ({BAD: "warn"}, "all GPUs")
    assert finding.reason == "it lost 70% of its speed in one slice of the burn-in"
