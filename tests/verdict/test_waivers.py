from dataclasses import replace
from datetime import date

import pytest

from sb.errors import UsageError
from sb.results.findings import Finding
from sb.verdict.outcome import Verdict
from sb.verdict.settings.waivers import Waiver, Waivers, load_waivers
from tests.support.stand_in_node import surveyed

PORT = Finding("mlx5_3 port 1", "reject", "port-state", "it is down", "")
ABSENT = Finding("node", "incomplete", "unreachable", "no answer", "")


def waived(tmp_path, waiver, finding):
    (tmp_path / "w.yaml").write_text(f"waivers:\n  - {{reason: in March, {waiver}}}\n")
    waivers = Waivers(load_waivers(tmp_path / "w.yaml"), date.today())
    return Verdict({"gpu017": [waivers.apply(["gpu017"], finding)]}, notes=list(waivers.notes()))


@pytest.mark.parametrize(
    ("waiver", "finding", "state"),
    [
        ("node: gpu017, part: mlx5_3, until: 2999-03-31", PORT, "warn"),
        ("node: 'gpu*', check: port-state", PORT, "warn"),
        ("node: gpu01", PORT, "reject"),
        ("part: mlx5", PORT, "reject"),
        ("part: mlx5_3, check: xid", PORT, "reject"),
        ("until: 2020-01-01", PORT, "reject"),
        ("node: gpu017", ABSENT, "incomplete"),
        ("node: gpu017, check: unreachable", ABSENT, "warn"),
    ],
)
def test_a_waiver_covers_only_what_it_names_and_is_never_silent(tmp_path, waiver, finding, state):
    verdict = waived(tmp_path, waiver, finding)
    assert verdict.state == state
    assert ("in March" in verdict.findings["gpu017"][0].reason) == (state == "warn") == (not verdict.notes)


@pytest.mark.parametrize(("adapter", "is_counted"), [("mlx5_3", False), ("mlx5_1", True)])
def test_a_waived_storage_port_excuses_no_missing_rail(adapter, is_counted):
    short = Finding("NICs", "reject", "nic-count", "7 of 8", "", 7, 8)
    found = [replace(PORT, part=f"{adapter} port 1"), short]
    waivers = Waivers([Waiver("in March", part=adapter)], date.today())
    assert (short in waivers.without_counts_of_waived_ports("a", surveyed("hgx-h100"), found)) == is_counted


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("waivers: [{node: a}]", "waivers[0]: needs a `reason`"),
        ("waivers: [{reason: x, nodes: a}]", "'node'"),
        ("waivers: [{reason: x, node: }]", "has no value"),
        ("waivers: [{reason: x, node: ''}]", "is empty"),
        ("waivers: [{reason: x, until: March}]", "until: is not a date"),
        ("waivers: [{reason: x, until: 2027-02-30}]", "until: is not a date"),
    ],
)
def test_a_mistake_is_refused(tmp_path, text, complaint):
    (tmp_path / "w.yaml").write_text(text)
    with pytest.raises(UsageError) as error:
        load_waivers(tmp_path / "w.yaml")
    assert complaint in str(error.value)
