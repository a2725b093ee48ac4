"""A rejected node waits with the checks that its fault would slow, so that no good part is blamed."""

from datetime import date

import pytest

from sb.results.findings import Finding
from sb.verdict.coverage.postponed import Postponed
from sb.verdict.load.fleet import Fleet
from sb.verdict.settings.criteria import Requirement
from sb.verdict.settings.waivers import Waivers


@pytest.mark.parametrize(
    ("part", "waiting"), [("CPU", ["tcp-bw"]), ("disk", []), ("network", ["nccl-bw"]), ("GPU 3", ["nccl-bw"])]
)
def test_which_pair_checks_wait_for_a_repair(part, waiting):
    findings = {"a": [Finding(part, "reject", "peers", "it is slow", "Replace it.")]}
    postponed = Postponed(Fleet(["a"], list, [], {}), Waivers([], date.today()), findings, [], [])
    checks = [Requirement(name, name, "fabric", "pair") for name in ("tcp-bw", "ib-traffic", "nccl-bw")]
    assert [check.name for check in checks if postponed.of(check)] == waiting
