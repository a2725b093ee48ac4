"""Faults planted in a surveyed node, and what the rules make of each."""

import json
import os
import subprocess
import sys
from copy import deepcopy

import pytest

from sb import UsageError
from sb.health.checks import Surveyed, check_fleet
from sb.health.drift import find_drift
from sb.health.pcie import check_pcie
from sb.health.rules import load_rules
from sb.node.machine import NEEDS_ROOT, Machine
from sb.node.pci import read_pci
from sb.node.topology import FileSystem, Gpu, GpuProcess, Topology
from sb.results.typed import from_json
from sb.text import some
from tests.support import amdgpu, nvml, sysroots
from tests.support.sysroots import GPU_ADDRESSES, NIC_ADDRESSES

RULES = load_rules()
SURVEY = """
import json, pathlib, sys
from sb.node.machine import Machine
from sb.node.survey import survey
print(json.dumps(survey(Machine(pathlib.Path(sys.argv[1])), programs=False, kernel_log=False)["info"]["topology"]))
"""


@pytest.fixture(scope="module")
def healthy(tmp_path_factory):
    folder = tmp_path_factory.mktemp("nodes")
    env = {**os.environ, **nvml.stand_in(folder).env}
    roots = {"nvidia": sysroots.hgx_a100(folder / "nvidia"), "amd": sysroots.amd(folder / "amd")}
    for card in sysroots.AMD_GPU_ADDRESSES:
        amdgpu.write_metrics(roots["amd"] / "sys/bus/pci/devices" / card)
    return {
        vendor: from_json(
            Topology, json.loads(subprocess.check_output([sys.executable, "-c", SURVEY, root], env=env))
        )
        for vendor, root in roots.items()
    }


@pytest.fixture
def node(healthy):
    return deepcopy(healthy["nvidia"])


def judged(topology, peers=(), machine_type=None, rules=RULES):
    nodes = {"it": Surveyed(topology), **{f"peer{n}": Surveyed(peer) for n, peer in enumerate(peers)}}
    found = check_fleet(nodes, rules, machine_type)
    assert not any(findings for name, findings in found.items() if name != "it"), "a healthy peer was blamed"
    return found["it"]


def brief(findings):
    return [(finding.severity, finding.part, finding.check) for finding in findings]


def pci(topology, address, up=0):
    device = next(device for device in topology.pci if device.address == address)
    return pci(topology, device.parent, up - 1) if up else device


def change(target, **values):
    vars(target).update(values)


def port(topology, index):
    return topology.nics[index].ports[0]


@pytest.mark.parametrize("vendor", ["nvidia", "amd"])
def test_a_healthy_node_has_no_findings_alone_or_among_peers(healthy, vendor):
    assert len(healthy[vendor].gpus) == 8
    assert judged(healthy[vendor]) == judged(healthy[vendor], [*healthy.values()] * 2) == []


FAULTS = {
    "uncorrected ECC": (lambda n: n.gpus[3].reading.counters.update(uncorrected_ecc=1), "reject", "GPU 3", "uncorrected_ecc"),
    "much corrected ECC": (lambda n: n.gpus[3].reading.counters.update(corrected_ecc=20_000), "warn", "GPU 3", "corrected_ecc"),
    "remap failed": (lambda n: change(n.gpus[0], repair_failed=True), "reject", "GPU 0", "row-remap"),
    "remap pending": (lambda n: change(n.gpus[0], repair_pending=True), "reject", "GPU 0", "row-remap"),
    "ECC off next": (lambda n: change(n.gpus[1], ecc_enabled_after_reset=False), "warn", "GPU 1", "ecc-mode"),
    "lost": (lambda n: change(n.gpus[7], fault="GPU is lost", links=[]), "reject", "GPU 7", "gpu-lost"),
    "not in the driver": (lambda n: n.gpus.pop(), "reject", f"GPU {GPU_ADDRESSES[7]}", "gpu-count"),
    "off the bus": (lambda n: n.pci.remove(pci(n, n.gpus.pop().pci)), "reject", "GPUs", "gpu-count"),
    "NVLink down": (lambda n: change(n.gpus[2].links[5], active=False), "reject", "GPU 2", "gpu-links"),
    "too hot": (lambda n: change(n.gpus[5].reading, throttle=["power-cap", "sw-thermal"]), "reject", "GPU 5", "throttling"),
    "in use": (lambda n: change(n.gpus[4], processes=[GpuProcess(9, "train")]), "warn", "GPU 4", "gpu-processes"),
    "fabric": (lambda n: change(n.gpus[4], fabric_state="in progress"), "reject", "GPU 4", "fabric-manager"),
    "no fabric manager": (lambda n: change(n.platform, fabric_manager_running=False), "reject", "fabric manager", "fabric-manager"),
    "narrow GPU": (lambda n: change(n.gpus[6].reading.link, width=8), "reject", "GPU 6", "pcie-width"),
    "slow busy GPU": (lambda n: (change(n.gpus[6].reading.link, speed=8), change(n.gpus[6].reading, utilisation=99)), "reject", "GPU 6", "pcie-speed"),
    "slow NIC": (lambda n: change(pci(n, NIC_ADDRESSES[2]).link, speed=8), "reject", "mlx5_2", "pcie-speed"),
    "narrow switch": (lambda n: change(pci(n, GPU_ADDRESSES[0], 4).link, width=4), "reject", "PCI 0000:11:00.0", "pcie-width"),
    "narrow disk": (lambda n: change(pci(n, n.disks[0].pci).link, width=2), "warn", "nvme0n1", "pcie-width"),
    "narrow slot": (lambda n: (change(n.gpus[6].reading.link, width=8), change(pci(n, GPU_ADDRESSES[6], 1).link, max_width=8)), "warn", "GPU 6", "pcie-slot"),
    "older slot": (lambda n: (change(pci(n, NIC_ADDRESSES[0]).link, speed=8), change(pci(n, NIC_ADDRESSES[0], 1).link, max_speed=8)), "warn", "mlx5_0", "pcie-slot"),
    "capped root port": (lambda n: (change(pci(n, GPU_ADDRESSES[0], 4).link, width=4), change(pci(n, GPU_ADDRESSES[0], 5).link, max_width=4)), "warn", "PCI 0000:11:00.0", "pcie-slot"),
    "NIC without a driver": (lambda n: n.nics.pop(2), "reject", f"NIC {NIC_ADDRESSES[2]}", "nic-count"),
    "hidden by a container": (lambda n: (n.gpus.pop(), change(n.platform, confined=True)), "incomplete", f"GPU {GPU_ADDRESSES[7]}", "gpu-count"),
    "not ours to read": (lambda n: (n.unread.update({"GPU 2": "not permitted"}), change(n.gpus[2], links=[])), "incomplete", "node", "unchecked"),
    "ECC unreadable": (lambda n: n.gpus[2].reading.counters.clear(), "incomplete", "GPU 2", "unchecked"),
    "power cap": (lambda n: change(n.gpus[2].reading, power_limit=100), "warn", "GPU 2", "power-limit"),
    "AER at the far end": (lambda n: pci(n, GPU_ADDRESSES[1], 1).counters.update(aer_fatal=1), "reject", "GPU 1", "aer_fatal"),
    "ACS": (lambda n: change(pci(n, GPU_ADDRESSES[1], 1), acs_redirects=True), "warn", "PCIe switches", "acs"),
    "IOMMU": (lambda n: change(n.platform, iommu="translating"), "warn", "IOMMU", "iommu"),
    "flaps": (lambda n: port(n, 3).counters.update(link_downed=255), "warn", "mlx5_3 port 1", "link_downed"),
    "full disk": (lambda n: n.file_systems.append(FileSystem("/", "/dev/a", "ext4", 1000, 1)), "reject", "disk /", "disk-full"),
    "no inodes": (lambda n: n.file_systems.append(FileSystem("/", "/dev/a", "ext4", 1000, 900, 0)), "reject", "disk /", "disk-full"),
    "no NVML": (lambda n: n.unread.update({"NVIDIA GPUs": "Driver Not Loaded"}), "incomplete", "node", "unchecked"),
}  # fmt: skip


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_one_finding_about_its_part(node, name):
    plant, *expected = FAULTS[name]
    plant(node)
    (finding,) = judged(node)
    assert [finding.severity, finding.part, finding.check] == expected
    assert finding.action


HARMLESS = {
    "an idle GPU's slow link": lambda n: change(n.gpus[0].reading.link, speed=2.5),
    "a power cap": lambda n: change(n.gpus[0].reading, throttle=["power-cap"]),
    "a few corrected errors": lambda n: n.gpus[0].reading.counters.update(corrected_ecc=3),
    "a bridge above a slower device": lambda n: change(pci(n, NIC_ADDRESSES[0], 1).link, max_speed=32, max_width=32),
    "a virtual function": lambda n: (change(pci(n, NIC_ADDRESSES[0]), virtual_function=True), change(pci(n, NIC_ADDRESSES[0]).link, width=1)),
    "ACS and IOMMU in a virtual machine": lambda n: (change(n.platform, virtual=True, iommu="translating"), change(pci(n, GPU_ADDRESSES[1], 1), acs_redirects=True)),
    "an unused Ethernet port": lambda n: change(port(n, 0), state="DOWN", link_layer="Ethernet"),
}  # fmt: skip


@pytest.mark.parametrize("name", HARMLESS)
def test_what_looks_like_a_fault_and_is_none(node, name):
    HARMLESS[name](node)
    assert judged(node) == []


@pytest.mark.parametrize(
    ("fault", "check"),
    [({"state": "DOWN", "physical_state": "Polling"}, "port-state"), ({"rate": 100}, "port-rate")],
)
def test_a_bad_port_is_named_alone_and_is_rejected_among_peers_or_by_the_machine_type(
    node, healthy, fault, check
):
    change(port(node, 4), **fault)
    assert brief(judged(node)) == [("warn" if "rate" in fault else "reject", "mlx5_4 port 1", check)]
    assert brief(judged(node, [healthy["nvidia"]])) == [("reject", "mlx5_4 port 1", check)]
    assert (
        judged(node, machine_type="azure-ndv4")[0].reason
        == "7 of 8 active RDMA ports of 200 Gb/s (compared with its machine type)"
    )
    alike = check_fleet(dict.fromkeys("abc", Surveyed(node)), RULES)
    assert brief(alike["a"]) == [("warn", "mlx5_4 port 1", check)]


def test_peers_show_what_is_missing_from_an_unknown_machine(node):
    for gpu in node.gpus:
        gpu.model = "Future 9000"
    peers = [deepcopy(node)] * 3
    lost = node.gpus.pop().pci
    node.pci.remove(pci(node, lost))
    node.pci.remove(pci(node, node.nics.pop(0).pci))
    assert judged(node) == []
    assert [finding.reason for finding in judged(node, peers)] == [
        f"7 of 8 GPUs; {lost} is missing (compared with its peers)",
        "7 of 8 RDMA adapters (compared with its peers)",
    ]
    node.gpus[0].pci, node.pci = "0001:00:00.0", []
    assert judged(node, peers)[0].reason == "7 of 8 GPUs (compared with its peers)", "its addresses differ"
    node.gpus = []
    missing = some(sorted(gpu.pci for gpu in peers[0].gpus))
    assert judged(node, peers)[0].reason == f"0 of 8 GPUs; {missing} are missing (compared with its peers)"


def test_rules_differ_by_platform(healthy):
    node = deepcopy(healthy["amd"])
    change(node.platform, iommu="off", boot_arguments=["quiet"])
    node.gpus[2].links.pop()
    assert brief(judged(node)) == [
        ("reject", "GPU 2", "gpu-links"),
        ("warn", "IOMMU", "iommu"),
        ("warn", "kernel", "boot-arguments"),
    ]


def test_in_a_container_the_gpus_may_speak_for_the_fabric_manager(node):
    node.platform.fabric_manager_running = None
    node.unread["fabric manager"] = "the host's processes are hidden"
    assert brief(judged(node)) == [("warn", "node", "unchecked")]
    for gpu in node.gpus:
        gpu.fabric_state = "completed"
    assert brief(judged(node)) == [("info", "node", "unchecked")]


def test_the_need_for_root_is_said_once_and_never_passes_a_gpu_node(node):
    node.unread.update(dict.fromkeys(("kernel log", "ACS", "memory modules"), NEEDS_ROOT))
    (finding,) = judged(node)
    assert (finding.severity, finding.reason) == (
        "incomplete",
        "not checked (needs root): kernel log, ACS",
    )
    assert brief(judged(Topology(unread={"kernel log": NEEDS_ROOT}))) == [("info", "node", "unchecked")]


def test_the_fleet_outvotes_a_wrong_clock_on_the_control_machine():
    nodes = {
        name: Surveyed(Topology(), clock_offset=offset)
        for name, offset in {"a": 100, "b": 100.5, "c": 40}.items()
    }
    found = check_fleet(nodes, RULES)
    assert {name: [finding.reason for finding in findings] for name, findings in found.items()} == {
        "a": [],
        "b": [],
        "c": ["it is 60 s behind"],
    }


def test_a_site_overrides_single_rules_and_adds_platforms(node, tmp_path):
    (tmp_path / "site.yaml").write_text(
        "counters: {uncorrected_ecc: {total: {reject: 5, warn: 1}}}\n"
        "platforms: {ours: {match: {product: G492}, gpus: 10}}\n"
        "kernel: {xid: {63: {severity: reject}}}\n"
    )
    rules = load_rules(tmp_path / "site.yaml")
    node.gpus[0].reading.counters.update(uncorrected_ecc=2)
    assert brief(judged(node, rules=rules)) == [
        ("reject", "GPUs", "gpu-count"),
        ("warn", "GPU 0", "uncorrected_ecc"),
    ]
    assert (rules.kernel.xid["63"].severity, rules.kernel.xid["63"].meaning) == (
        "reject",
        RULES.kernel.xid["63"].meaning,
    )


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("disk_usde: {warn: 1}", r"site\.yaml:1: disk_usde: unknown key; did you mean 'disk_used'"),
        (
            "counters:\n  uncorected_ecc: {total: {warn: 1}}",
            r"site\.yaml:2: .*did you mean 'uncorrected_ecc'",
        ),
        ("kernel: {xid: {79: {severity: fatal}}}", "kernel.xid.79.severity: expected"),
        ("platforms: {x: {match: {gpu: '('}}}", "not a regular expression"),
        ("disk_used: {warn: 95}", "write 95% as 0.95"),
        ("- a", "expected a map"),
    ],
)
def test_a_mistake_in_a_sites_rules_is_an_error(tmp_path, text, complaint):
    (tmp_path / "site.yaml").write_text(text)
    with pytest.raises(UsageError, match=complaint):
        load_rules(tmp_path / "site.yaml")


def test_drift_names_the_few_that_differ(node, healthy):
    node.versions["driver"] = "535.54"
    node.memory_bytes -= 4096
    node.platform.boot_arguments.append("root=UUID=its-own")
    fleet = {f"n{n}": node if n in (7, 40) else healthy["nvidia"] for n in range(512)}
    assert list(map(str, find_drift(fleet))) == ["510 nodes have driver 550.90.07; 2 have 535.54: n7, n40"]


def test_a_fabric_without_a_subnet_manager_passes_on_no_node(node):
    for index in range(8):
        change(port(node, index), state="INIT")
    found = check_fleet({"a": Surveyed(node), "b": Surveyed(node)}, RULES)
    assert [{finding.severity for finding in findings} for findings in found.values()] == [{"reject"}] * 2


def test_one_spare_cable_rejects_nobody(node, healthy):
    change(port(node, 7), state="DOWN", physical_state="Disabled")
    found = check_fleet({**dict.fromkeys("abc", Surveyed(node)), "d": Surveyed(healthy["nvidia"])}, RULES)
    assert [(f.severity, f.reason) for f in found["a"]] == [
        ("warn", "it is DOWN (Disabled), and active on 1 of 3 peers")
    ]


def test_one_dead_roce_rail_is_noticed_on_a_lone_node(node):
    for index in range(8):
        change(port(node, index), link_layer="Ethernet")
    change(port(node, 3), state="DOWN", physical_state="Polling")
    assert brief(judged(node)) == [("reject", "mlx5_3 port 1", "port-state")]


def test_most_nodes_lack_a_gpu_by_design_only_if_it_is_the_same_one(node):
    def without(index):
        less = deepcopy(node)
        less.pci.remove(pci(less, less.gpus.pop(index).pci))
        return less

    def lacks_one(one, peers):
        found = check_fleet({f"n{n}": Surveyed(each) for n, each in enumerate([one, *peers])}, RULES)
        return "gpu-count" in {finding.check for finding in found["n0"]}

    for gpu in node.gpus:
        gpu.model = "Future 9000"
    assert lacks_one(without(0), [node, *map(without, (1, 2, 3))])
    assert not lacks_one(without(0), [node, *map(without, (0, 0, 0))])


def test_a_board_that_lost_its_nvswitches_is_rejected(node):
    node.pci = [device for device in node.pci if device.address not in sysroots.NVSWITCH_ADDRESSES]
    for gpu in node.gpus:
        gpu.links = []
    assert brief(judged(node)) == [("reject", f"GPU {index}", "gpu-links") for index in range(8)]


def test_the_machine_type_holds_a_node_to_its_model_and_its_pcie_generation(node):
    assert judged(node, machine_type="dgx-a100") == []
    assert ("reject", "GPU 0", "gpu-model") in brief(judged(node, machine_type="dgx-h100"))
    change(pci(node, GPU_ADDRESSES[1], 1).link, max_speed=8)
    assert brief(judged(node, machine_type="dgx-a100")) == [("reject", "GPU 1", "pcie-slot")]


@pytest.mark.parametrize(("identity", "checks"), [("1b36:000c", []), ("1022:1483", ["pcie-slot"])])
def test_an_emulated_root_port_is_no_slow_slot(tmp_path, identity, checks):
    bus = tmp_path / "sys/devices/pci0000:00"
    port = sysroots.add_bridge(tmp_path, bus, "0000:00:02.0", 0, identity, speed=16, width=32)
    sysroots.add_device(tmp_path, port, "0000:01:00.0", "10de:2330", 0x030200, "nvidia", 0, speed=32)
    topology = Topology(pci=read_pci(Machine(tmp_path)), gpus=[Gpu(0, "nvidia", "0000:01:00.0")])
    assert [one.check for one in check_pcie(topology, RULES.platforms["dgx-h100"], RULES)] == checks


def test_less_memory_and_fewer_disks_than_peers(node, healthy):
    node.memory_bytes *= 31 / 32
    node.disks.pop()
    assert brief(judged(node, [healthy["nvidia"]])) == [
        ("warn", "memory", "memory-size"),
        ("warn", "disks", "disk-count"),
    ]


@pytest.mark.parametrize("is_remote", [False, True])
def test_one_remote_machine_does_not_pass_under_two_names(node, is_remote):
    found = check_fleet({"a": Surveyed(node), "b": Surveyed(node, is_remote=is_remote)}, RULES)
    assert brief(found["a"]) == brief(found["b"]) == [("incomplete", "GPUs", "gpu-identity")] * is_remote


def test_a_gpu_from_a_node_that_is_off_holds_back_only_that_node(node):
    found = check_fleet({"a": Surveyed(node, is_absent=True), "b": Surveyed(node, is_remote=True)}, RULES)
    assert (brief(found["a"]), found["b"]) == ([("incomplete", "node", "unreachable")], [])
