"""A lesser fault hides no greater one, so its waiver lets none pass."""

import pytest

from sb.verdict.settings.waivers import Waiver
from tests.perf.campaign import FABRIC
from tests.support.campaign import Cluster, Fault, name_of

N2 = name_of(2)
GEMM = ("gemm-flops",)
SHARED = (Waiver("as ordered", check="shared"),)


def on(nodes, kind, slot, factor):
    return [Fault(kind, name_of(number), slot, factor) for number in range(nodes)]


HIDDEN = {
    "a shared rail": (FABRIC, on(12, "link", 2, 0.7), Fault("link", N2, 2, 0.2), SHARED),
    "a shared rail, one way": (FABRIC, on(12, "link", 2, 0.7), Fault("send", N2, 2, 0.2), SHARED),
    "a switch": (
        FABRIC,
        [Fault("switch", "leaf0", 2, 0.8)],
        Fault("link", N2, 2, 0.3),
        (Waiver("to be replaced", part="switch"), Waiver("to be replaced", check="fabric")),
    ),
    "a rack": (GEMM, on(4, "gpu", None, 0.8), Fault("gpu", N2, 3, 0.5), SHARED),
    "all GPUs": (
        GEMM,
        [Fault("gpu", N2, None, 0.8)],
        Fault("gpu", N2, 3, 0.5),
        (Waiver("capped", part="all GPUs"),),
    ),
    "all adapters": (
        FABRIC,
        [Fault("link", N2, None, 0.8)],
        Fault("link", N2, 3, 0.5),
        (Waiver("old cables", part="all adapters"),),
    ),
    "a rack's collectives": (
        ("nccl-bw:fleet",),
        on(4, "crowded", None, 0.7),
        Fault("crowded", N2, None, 0.2),
        SHARED,
    ),
}


@pytest.mark.parametrize("is_waived", [False, True])
@pytest.mark.parametrize("name", HIDDEN)
def test_a_part_that_is_far_slower_than_the_fault_around_it_is_rejected(name, is_waived):
    checks, lesser, greater, waivers = HIDDEN[name]
    cluster = Cluster(16, [*lesser, greater], leaf_size=4, only=checks).accept(waivers=waivers * is_waived)
    parts = ["node"] if greater.kind == "crowded" else greater.parts
    (finding,) = (
        one for one in cluster.verdict.findings[N2] if one.part in parts and one.severity == "reject"
    )
    assert finding.value / finding.expected == pytest.approx(greater.factor, abs=0.05)
    assert [node for node, state in cluster.troubled.items() if state == "reject"] == [N2]


@pytest.mark.parametrize("name", HIDDEN)
def test_a_waiver_accepts_the_lesser_fault_alone(name):
    checks, lesser, _, waivers = HIDDEN[name]
    assert (
        "reject"
        not in Cluster(16, lesser, leaf_size=4, only=checks).accept(waivers=waivers).troubled.values()
    )
