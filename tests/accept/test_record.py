"""What a campaign remembers from one invocation to the next."""

from dataclasses import replace
from datetime import date

import pytest

from sb.node.topology import Gpu, Topology
from sb.results.findings import Finding
from sb.results.folder import RunFolder
from sb.verdict.events.part_history import part_findings
from sb.verdict.load.record import Invocation, Record, Terms, load_record, save_record
from sb.verdict.load.visits import Fault, Visit, replacements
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


@pytest.mark.parametrize(
    ("lines", "count", "boot_id", "is_still"),
    [
        ("ab", 9, "first", True),
        ("ab", 10, "first", False),  # It was logged again.
        ("hi", 2, "first", True),  # The log has wrapped.
        ("hi", 2, "second", False),
    ],
)
def test_an_old_error_is_told_from_a_new_one_like_it(lines, count, boot_id, is_still):
    old, now = replace(XID, value=9, evidence=["a", "b"]), replace(XID, value=count, evidence=list(lines))
    assert Visit(boot_id="first").is_still(old, now, boot_id) is is_still


def visited(folder, *visits):
    """Return what part history says after these visits, each the serials in a's slots and its findings."""
    record = Record(Terms(), {"a": [Visit()]})
    for number, (serials, found) in enumerate(visits):
        listed = [(f"0000:0{slot}:00.0", serial) for slot, serial in enumerate(serials) if serial != "-"]
        gpus = [Gpu(index, "nvidia", pci, serial=serial) for index, (pci, serial) in enumerate(listed)]
        topologies = {"a": Topology(gpus=gpus)}
        record.begin(topologies, RunFolder(folder), recheck=True, chosen=["a"] * (number > 0))
        record.add_first_health("a", found)
        record.end(Verdict({"a": found}, unwaived={"a": found}), topologies)
    return [(one.part, one.severity) for _, one in part_findings(record, Waivers((), date.today()))]


@pytest.mark.parametrize(("at_last", "found"), [("ABC", [("GPU 1", "reject")]), ("AXC", [("GPU 1", "info")])])
def test_a_gpu_that_has_left_the_drivers_list_is_known_by_its_address(tmp_path, at_last, found):
    fallen = replace(XID, part="GPU 0000:01:00.0", pci="0000:01:00.0")
    assert visited(tmp_path, ("ABC", []), ("A-C", [fallen]), (at_last, [])) == found


def test_a_lost_part_is_not_replaced_by_a_new_one_that_takes_its_name(tmp_path):
    found = visited(tmp_path, ("ABC", []), ("ABC", [replace(XID, part="GPU 1")]), ("A-X", []))
    assert ("GPU 1", "reject") in found


def test_a_part_that_leaves_after_an_error_that_names_none_warns_in_its_new_node():
    faults = [Fault("memory controller MC0", "host-memory", "an error", [], "reject")]

    def modules(*serials):
        return {f"DIMM {slot}": serial for slot, serial in enumerate(serials)}

    visits = {
        "a": [Visit(serials=modules(*"ABC"), faults=faults), Visit(serials=modules(*"XBC"))],
        "b": [Visit(serials=modules(*"XYZ")), Visit(serials=modules(*"AYZ"))],
    }
    found = part_findings(Record(Terms(), visits), Waivers((), date.today()))
    assert [(node, one.part, one.severity) for node, one in found if one.severity != "info"] == [
        ("b", "DIMM 0", "warn")
    ]


@pytest.mark.parametrize(("serials", "replaced"), [("BA", []), ("BX", [("sdb", "B", "X")])])
def test_disks_that_exchange_their_names_were_not_replaced(serials, replaced):
    visits = [Visit(serials=dict(zip(("sda", "sdb"), own, strict=True))) for own in ("AB", serials)]
    assert [one[1:] for one in replacements(visits)] == replaced


def test_a_gpu_that_never_showed_a_serial_only_warns_once_its_slot_has_one(tmp_path):
    first = replace(XID, part="GPU 0000:02:00.0", pci="0000:02:00.0")
    found = visited(tmp_path, ("AB-", [first]), ("AB-", [replace(first, evidence=["again"])]), ("ABC", []))
    assert {severity for _, severity in found} == {"warn"}


def test_another_machine_arrives_with_errors_of_its_own(tmp_path):
    switch = replace(XID, part="NVSwitch 0", check="sxid")
    assert visited(tmp_path, ("AB", []), ("XY", [switch]), ("XY", [])) == [("NVSwitch 0", "warn")]


def test_an_error_that_names_no_part_follows_its_machine_to_another_name():
    faults = [Fault("memory", "host-memory", "an error", [], "reject")]
    one, other = {"GPU 0": "A"}, {"GPU 0": "B"}
    visits = {
        "a": [Visit(serials=one, faults=faults), Visit(serials=other)],
        "b": [Visit(serials=other), Visit(serials=one)],
    }
    found = part_findings(Record(Terms(), visits), Waivers((), date.today()))
    assert [node for node, one in found if one.severity == "reject"] == ["b"]


def test_a_node_whose_absence_is_waived_has_not_passed():
    away = Fault("node", "unreachable", "no route", [], "incomplete")
    assert Record(
        Terms(), {"a": [Visit(state="warn", faults=[away])], "b": [Visit(state="warn")]}
    ).passed == {"b"}
