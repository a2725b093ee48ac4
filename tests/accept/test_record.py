"""What a campaign remembers from one invocation to the next."""

from datetime import date

import pytest

from sb.node.topology import Topology
from sb.results.findings import Finding
from sb.results.folder import RunFolder
from sb.verdict.events.part_history import part_findings
from sb.verdict.load.visits import Fault, Invocation, Record, Terms, Visit, load_record, save_record
from sb.verdict.outcome import Verdict
from sb.verdict.settings.waivers import Waivers

XID = Finding("GPU 3", "reject", "xid", "Xid 79", "Reseat it.", 1, evidence=["NVRM: Xid (PCI:0:0): 79"])


@pytest.mark.parametrize(("recheck", "remembered"), [(False, [XID]), (True, [])])
def test_only_a_recheck_forgets_what_a_reboot_wiped_from_the_kernel_log(tmp_path, recheck, remembered):
    record = Record(Terms(), {"a": [Visit()]})
    for _ in range(2):
        record.add_first_health("a", [XID])
        assert record.visits["a"][-1].health == [XID]
    record.end(Verdict({"a": [XID]}, unwaived={"a": [XID]}), {})
    save_record(RunFolder(tmp_path), record)
    record = load_record(RunFolder(tmp_path), ["a"])
    record.begin({"a": Topology()}, RunFolder(tmp_path), recheck=recheck)
    record.add_first_health("a", [])
    assert record.visits["a"][-1].health == remembered


def test_a_node_that_first_answers_at_a_resume_arrives_then(tmp_path):
    record = Record(Terms(), {"a": [Visit(ended="2026-01-05", state="incomplete")]})
    record.begin({"a": Topology()}, RunFolder(tmp_path), recheck=False)
    record.add_first_health("a", [XID])
    assert record.visits["a"][-1].arrived_with == [XID]


@pytest.mark.parametrize(("at_first", "rejected"), [("own", ["b"]), ("bad", [])])
def test_a_bad_part_is_followed_while_its_old_node_is_off(at_first, rejected):
    """A serial that both nodes had from the start is a virtual machine's."""
    donor = Visit(serials={"mlx5_3": "bad"}, faults=[Fault("mlx5_3", "aer", "fatal", ["bad"], "reject")])
    visits = {"a": [donor], "b": [Visit(serials={"mlx5_3": one}) for one in (at_first, "bad")]}
    found = part_findings(Record(Terms(), visits, Invocation({"a": "off"})), Waivers((), date.today()))
    assert [node for node, one in found if one.severity == "reject"] == rejected
