"""The real pynvml against the stand-in library, each time in a process of its own."""

import os
import pickle
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pynvml
import pytest

from sb.node import nvidia, nvml
from sb.node.topology import Gpu, GpuLink, GpuProcess, GpuReading, PciDevice, PcieLink
from tests.support import pythons, sysroots
from tests.support.nvml import stand_in
from tests.support.sysroots import GPU_ADDRESSES, NVSWITCH_ADDRESSES, UUIDS, put

REPOSITORY = Path(__file__).parents[2]
LINKS = dict.fromkeys(["link_errors", "link_replays", "link_recoveries"], 0)
COUNTERS = {"corrected_ecc": 0, "uncorrected_ecc": 0, "pcie_replays": 0, **LINKS}
CLUSTER = "9c6f5af3-53bf-49b5-a436-b66766c413c3"
ROWS = {"remap_correctable_error": 0, "remap_uncorrectable_error": 0}
SCRIPT = """
import os, pickle, sys
from pathlib import Path
from sb.node import nvidia
from sb.node.machine import Machine, within

def change(line):
    with open(os.environ["NVML_SCENARIO"], "a") as file:
        print(line, file=file)

machine = Machine(Path(sys.argv[1]), float(sys.argv[2]))
exec(sys.argv[3])
sys.stdout.buffer.write(pickle.dumps((answer, machine.unread)))
"""


class Node:
    def __init__(self, root, folder):
        self.root, self.nvml = root, stand_in(folder)
        self.set = self.nvml.set
        self.python, self.unread = sys.executable, None
        shutil.copy(pynvml.__file__, folder)  # as a node has it: alone, with nothing installed
        self.env = {**os.environ, **self.nvml.env, "PYTHONPATH": f"{REPOSITORY}:{folder}"}

    def run(self, code, deadline=20):
        command = [self.python, "-S", "-c", SCRIPT, self.root, str(deadline), code]
        done = subprocess.run(command, env=self.env, capture_output=True, timeout=60)
        assert (done.returncode, done.stderr.decode()) == (0, "")
        answer, self.unread = pickle.loads(done.stdout)
        return answer

    def read(self, deadline=20):
        gpus, self.versions = self.run("answer = nvidia.read_gpus(machine)", deadline)
        return gpus


@pytest.fixture(scope="module")
def healthy_root(tmp_path_factory):
    return sysroots.hgx_a100(tmp_path_factory.mktemp("ndv4"))


@pytest.fixture
def node(healthy_root, tmp_path):
    return Node(healthy_root, tmp_path)


@pytest.fixture
def own_node(tmp_path):
    """One whose files a test may change."""
    return Node(sysroots.hgx_a100(tmp_path / "root"), tmp_path)


def healthy(index):
    return Gpu(
        index,
        "nvidia",
        pci=GPU_ADDRESSES[index],
        model="NVIDIA A100-SXM4-40GB",
        uuid=UUIDS[index],
        serial=f"156472000410{index}",
        firmware="92.00.45.00.03",
        ecc_enabled=True,
        ecc_enabled_after_reset=True,
        mig_enabled=False,
        repair_pending=False,
        repair_failed=False,
        links=[GpuLink("nvlink", link, True, NVSWITCH_ADDRESSES[link // 2]) for link in range(12)],
        processes=[],
        reading=GpuReading(
            34, 62, 400, 0, 0, 40 << 30, 1410, 1215, [], PcieLink(16, 16, 16, 16), COUNTERS | ROWS
        ),
    )


def from_files(index, **more):
    return Gpu(
        index,
        "nvidia",
        GPU_ADDRESSES[index],
        "NVIDIA A100-SXM4-40GB",
        UUIDS[index],
        None,
        "92.00.45.00.03",
        **more,
    )


@pytest.mark.parametrize("version", [None, "3.9"])
def test_a_healthy_node(node, version):
    node.python = pythons.of_version(version) if version else sys.executable
    assert node.read() == [healthy(index) for index in range(8)]
    assert (node.versions, node.unread) == ({"driver": "550.90.07", "cuda": "12.4"}, {})


def test_the_live_machine_needs_nothing_on_its_bus(node):
    node.root = "/"
    node.set(count=2, driver="535.54.03", cuda=12020)
    assert node.read() == [healthy(0), healthy(1)]
    assert node.versions == {"driver": "535.54.03", "cuda": "12.2"}


@pytest.mark.parametrize(
    ("settings", "changes"),
    [
        (
            {"temperature": 91, "power": 398, "utilisation": 99},
            {"temperature": 91, "power": 398, "utilisation": 99},
        ),
        ({"power_limit": 250, "memory_used": 3}, {"power_limit": 250, "memory_used": 3 << 20}),
        ({"throttle": 0x1}, {}),
        ({"throttle": 0x48}, {"throttle": ["hw-slowdown", "hw-thermal"]}),
        ({"throttle": 0xA4}, {"throttle": ["power-cap", "sw-thermal", "power-brake"]}),
        ({"pcie_gen": 1, "pcie_width": 8}, {"link": PcieLink(2.5, 8, 16, 16)}),
        ({"pcie_gen": 3, "pcie_slot_gen": 3}, {"link": PcieLink(8, 16, 16, 16)}),
        ({"corrected_ecc": 5, "uncorrected_ecc": 2}, {"corrected_ecc": 5, "uncorrected_ecc": 2}),
        ({"ecc_pending": 0}, {"ecc_enabled_after_reset": False}),
        ({"pcie_replays": 70}, {"pcie_replays": 70}),
        (
            {"remap_correctable": 11, "remap_pending": 1},
            {"remap_correctable_error": 11, "repair_pending": True},
        ),
        (
            {"remap_uncorrectable": 9, "remap_failed": 1},
            {"remap_uncorrectable_error": 9, "repair_failed": True},
        ),
        ({"sram_threshold": 1}, {"repair_failed": True}),
        (
            {"fabric_state": 3, "cluster": CLUSTER, "clique": 7},
            {"fabric_state": "completed", "nvlink_domain": f"{CLUSTER}.7"},
        ),
        ({"fabric_state": 1}, {"fabric_state": "not started"}),
        ({"fabric_state": 2}, {"fabric_state": "in progress"}),
        ({"fabric_state": 3}, {"fabric_state": "completed"}),
        ({"fabric_state": 3, "fabric_status": 10}, {"fabric_state": "failed: Timeout"}),
        ({"process": 2210}, {"processes": [GpuProcess(2210, "nv-fabricmanage", 1 << 30)]}),
        ({"process": 99}, {"processes": [GpuProcess(99, None, 1 << 30)]}),
    ],
    ids=str,
)
def test_a_fault_shows_in_its_own_fields_of_its_own_gpu(node, settings, changes):
    node.set(3, **settings)
    expected = [healthy(index) for index in range(8)]
    gpu = expected[3]
    for name, value in changes.items():
        home = next(each for each in (vars(gpu), vars(gpu.reading), gpu.reading.counters) if name in each)
        home[name] = value
    assert node.read() == expected


def test_nvlink_errors_are_counted_apart_in_each_generation(node):
    node.set(nvlink_crc=500, nvlink_replays=2, nvlink_recoveries=1, nvlink_packet_errors=9)
    node.set(1, nvlink_generation=4)
    node.set(2, nvlink_generation=5)
    found = [
        {name: count for name, count in gpu.reading.counters.items() if name.startswith("link")}
        for gpu in node.read()[:3]
    ]
    common = {"link_errors": 500, "link_recoveries": 1}
    assert found == [*[{**common, "link_replays": 2}] * 2, {**common, "link_packet_errors": 9}]


def test_the_recovery_action_and_the_fabrics_health_are_alarms(node):
    node.set(fabric_state=3)
    cases = [
        ({"recovery_action": 2}, ["node-reboot"]),
        ({"recovery_action": 4, "fabric_health": 0x1A9}, ["gpu-reset", "nvlink-degraded"]),
        ({"recovery_action": 99}, ["other-recovery"]),
        ({"recovery_action": -1, "fabric_health": 0}, []),
        ({"fabric_health": 0xAA}, []),
        ({"fabric_health": 0x19A}, ["nvlink-route-unhealthy"]),
        (
            {"fabric_health": 0x566},
            ["nvlink-route-recovery", "nvlink-access-timeout", "nvlink-misconfigured"],
        ),
        ({"fabric_health": 0x255, "fabric_state": 2}, []),
    ]
    for index, (settings, _) in enumerate(cases):
        node.set(index, **settings)
    assert [gpu.reading.alarms for gpu in node.read()] == [alarms for _, alarms in cases]


def test_links_that_are_down_are_listed_and_absent_ones_are_not(node):
    node.set(0, nvlinks_down=2)
    node.set(1, nvlinks=0)
    node.set(2, nvlinks=18)
    gpus = node.read()
    assert gpus[0].links == [GpuLink("nvlink", 0, False), GpuLink("nvlink", 1, False), *healthy(0).links[2:]]
    assert (gpus[1].links, gpus[1].reading.counters.get("link_errors")) == ([], None)
    assert (len(gpus[2].links), gpus[2].fault) == (18, None)


def test_what_a_mode_hides_is_not_zero(node):
    node.set(0, ecc=0)
    node.set(1, mig=1)
    without_ecc, partitioned, *_ = node.read()
    assert without_ecc.ecc_enabled is False
    assert without_ecc.reading.counters == {"pcie_replays": 0, **LINKS, **ROWS}
    assert (partitioned.mig_enabled, partitioned.repair_pending) == (True, None)
    assert (partitioned.reading.utilisation, partitioned.reading.counters) == (None, COUNTERS)


def test_an_older_gpu_retires_pages(node):
    node.set(0, retired_pages=17, retired_pending=1)
    gpu = node.read()[0]
    assert gpu.reading.counters == {**COUNTERS, "retired_pages": 17}
    assert (gpu.repair_pending, gpu.repair_failed) == (True, None)


def test_an_unsupported_call_gives_none_and_no_fault(node):
    node.set(5, unsupported=["nvmlDeviceGetPowerUsage", "nvmlDeviceGetSerial", "nvmlDeviceGetTemperature"])
    expected = healthy(5)
    expected.serial = expected.reading.power = expected.reading.temperature = None
    assert (node.read()[5], node.unread) == (expected, {})


def test_the_threads_of_the_gpus_share_none_of_pynvmls_default_buffers(node):
    node.set(module=7)
    code = """
import ctypes, pynvml
modules = {gpu.module for gpu in nvidia.read_gpus(machine)[0]}
defaults = [(name, one) for name, call in vars(pynvml).items() for one in getattr(call, "__defaults__", None) or ()]
buffers = [(name, one) for name, one in defaults if isinstance(one, (ctypes._SimpleCData, ctypes.Structure))]
answer = modules, [name for name, one in buffers if any(bytes(one))]
"""
    assert node.run(code) == ({7}, [])


def test_the_fabric_is_read_whatever_pynvml_calls_its_structs(node):
    node.set(fabric_state=1)
    forget = (
        "import pynvml; [delattr(pynvml, name) for name in dir(pynvml) if name.startswith('c_nvmlGpuFabric')]"
    )
    assert node.run(f"{forget}; answer = nvidia.read_gpus(machine)[0][0].fabric_state") == "not started"


def test_our_numbers_are_nvmls_own():
    def numbers(prefix, names):
        return [getattr(pynvml, prefix + name) for name in names.split()]

    refusals = (
        "INVALID_ARGUMENT NOT_SUPPORTED NO_PERMISSION FUNCTION_NOT_FOUND ARGUMENT_VERSION_MISMATCH DEPRECATED"
    )
    assert sorted(nvml._NEVER_ANSWERS) == numbers("NVML_ERROR_", refusals)
    assert sorted(nvml._FAULTS) == numbers(
        "NVML_ERROR_", "INSUFFICIENT_POWER IRQ_ISSUE GPU_IS_LOST RESET_REQUIRED"
    )
    reasons = "SwPowerCap HwSlowdown SwThermalSlowdown HwThermalSlowdown HwPowerBrakeSlowdown"
    assert list(nvml._THROTTLES) == numbers("nvmlClocksEventReason", reasons)
    assert list(nvml._FABRIC_STATES) == numbers("NVML_GPU_FABRIC_STATE_", "NOT_STARTED IN_PROGRESS COMPLETED")
    packets = "MALFORMED_PACKET_ERRORS BUFFER_OVERRUN_ERRORS RCV_ERRORS RCV_REMOTE_ERRORS RCV_GENERAL_ERRORS"
    newest = f"EFFECTIVE_ERRORS {packets} LOCAL_LINK_INTEGRITY_ERRORS SYMBOL_ERRORS LINK_RECOVERY_EVENTS"
    oldest = " ".join(f"{kind}_ERROR_COUNT_TOTAL" for kind in ("CRC_FLIT", "CRC_DATA", "REPLAY", "RECOVERY"))
    assert [list(sum(counters.values(), ())) for counters, _ in nvml._LINK_FIELDS] == [
        numbers("NVML_FI_DEV_NVLINK_COUNT_", newest),
        numbers("NVML_FI_DEV_NVLINK_ERROR_DL_", "CRC REPLAY RECOVERY"),
        numbers("NVML_FI_DEV_NVLINK_", oldest),
    ]
    assert nvml._RECOVERY_ACTION[0] == pynvml.NVML_FI_DEV_GET_GPU_RECOVERY_ACTION
    actions = "GPU_RESET NODE_REBOOT DRAIN_P2P DRAIN_AND_RESET RECOVER_IMEX_DOMAIN BUS_RESET SYSTEM_REBOOT"
    assert list(nvml._RECOVERIES) == numbers("NVML_GPU_RECOVERY_ACTION_", actions)
    flags = "DEGRADED_BW ROUTE_RECOVERY ROUTE_UNHEALTHY ACCESS_TIMEOUT_RECOVERY INCORRECT_CONFIGURATION"
    assert [*nvml._FABRIC_FLAGS, nvml._FABRIC_CONFIGURATION] == numbers(
        "NVML_GPU_FABRIC_HEALTH_MASK_SHIFT_", flags
    )


@pytest.mark.parametrize(("slot", "most"), [(8, 16), (32, 8), (None, 8)])
def test_a_narrow_slot_does_not_pass_for_a_narrow_gpu_unless_a_hypervisor_hides_it(slot, most):
    gpu = Gpu(0, "nvidia", "gpu", reading=GpuReading(link=PcieLink(16, 8, 16, 8)))
    devices = [
        PciDevice("slot", None, "1022", "1483", "0604", link=PcieLink(max_width=slot)),
        PciDevice("gpu", "slot", "10de", "20b0", "0302", link=PcieLink(16, 8, 16, 16)),
    ]
    nvidia.uncap_widths([gpu], devices)
    assert gpu.reading.link.max_width == most


def test_an_older_driver_is_asked_by_the_older_names(node):
    newer = "CurrentClocksEventReasons GpuMaxPcieLinkGeneration MemoryInfo_v2 ComputeRunningProcesses_v3"
    newer += " GpuFabricInfoV SramEccErrorStatus"
    node.set(missing=[f"nvmlDeviceGet{name}" for name in newer.split()])
    node.set(throttle=0x80, pcie_slot_gen=3, process=2210, fabric_state=3)
    gpu = node.read()[0]
    assert (gpu.reading.throttle, gpu.reading.link.max_speed) == (["power-brake"], 8)
    assert (gpu.reading.memory_total, [each.pid for each in gpu.processes]) == (40 << 30, [2210])
    assert (gpu.fabric_state, gpu.repair_failed, gpu.fault) == ("completed", False, None)


@pytest.mark.parametrize("version", [None, "3.9"])
def test_lost_and_hung_gpus_are_named_and_the_rest_are_read(node, version):
    node.python = pythons.of_version(version) if version else sys.executable
    faults = {0: "GPU is lost", 3: "no answer within 2 s", 4: "Unknown Error", 7: "GPU requires restart"}
    node.set(0, lost=1)
    node.set(3, hang=1)
    node.set(4, lost=999)
    node.set(7, lost=16)
    started = time.monotonic()
    gpus = node.read(deadline=2)
    assert time.monotonic() - started < 15
    assert gpus == [from_files(i, fault=faults[i]) if i in faults else healthy(i) for i in range(8)]


def test_a_lost_gpu_that_could_be_either_of_two_cards_is_not_guessed(node):
    node.set(count=7)
    node.set(6, lost=1)
    assert node.read()[6:] == [Gpu(6, "nvidia", fault="GPU is lost")]


def test_the_driver_s_question_marks_are_no_identity(own_node):
    text = "Model: \t\t Unknown\nGPU UUID: \t GPU-????????-????-????-????-????????????\nVideo BIOS: \t ??.??.??.??.??"
    put(own_node.root, {f"proc/driver/nvidia/gpus/{GPU_ADDRESSES[2]}/information": text})
    own_node.set(2, lost=1)
    assert own_node.read()[2] == Gpu(2, "nvidia", GPU_ADDRESSES[2], fault="GPU is lost")


def test_a_gpu_that_is_forbidden_is_unread_and_not_faulty(node):
    node.set(1, lost=4)
    assert (node.read()[1], node.unread) == (from_files(1), {"GPU 1": "this user may not use it"})


@pytest.mark.parametrize(
    ("settings", "why"),
    [
        ({"hang_init": 1}, "NVML did not start: no answer within 1 s"),
        ({"init_error": 9}, "NVML did not start: Driver Not Loaded"),
        ({"count": 0}, "NVML lists none"),
    ],
)
def test_the_driver_s_files_stand_in_for_nvml(node, settings, why):
    node.set(**settings)
    assert node.read(deadline=1) == [from_files(index) for index in range(8)]
    assert (node.versions, node.unread) == ({"driver": "550.90.07"}, {"NVIDIA GPUs": why})
    assert node.run("answer = nvidia.readers(machine)", deadline=1) == {}


def test_without_a_library_or_a_driver_the_bus_tells_and_pynvml_is_not_imported(own_node, tmp_path):
    shutil.rmtree(own_node.root / "proc/driver")
    (tmp_path / "libnvidia-ml.so.1").write_text("no library, and found before any real one")
    own_node.env["LD_LIBRARY_PATH"] = str(tmp_path)
    (gpus, versions), imported = own_node.run("answer = nvidia.read_gpus(machine), 'pynvml' in sys.modules")
    assert gpus == [Gpu(index, "nvidia", address) for index, address in enumerate(GPU_ADDRESSES)]
    assert (versions, imported) == ({}, False)
    assert own_node.unread == {"NVIDIA GPUs": "libnvidia-ml.so.1 is not installed"}


def test_a_node_without_such_gpus_has_nothing_to_note(node, tmp_path):
    node.root = sysroots.amd(tmp_path / "amd")
    answer = node.run("answer = nvidia.read_gpus(machine), nvidia.readers(machine), 'pynvml' in sys.modules")
    assert (answer, node.unread) == ((([], {}), {}, False), {})


def test_a_capture_of_another_boot_is_not_described_by_nvml(own_node):
    boot_id = "proc/sys/kernel/random/boot_id"
    put(own_node.root, {boot_id: Path("/", boot_id).read_text()})
    assert own_node.read()[0] == healthy(0)
    put(own_node.root, {boot_id: "0b6f5c9e-0000-4000-8000-000000000000"})
    assert own_node.read() == [from_files(index) for index in range(8)]
    assert own_node.unread == {"NVIDIA GPUs": "NVML describes this machine, not the captured one"}


def test_a_capture_of_another_bus_is_not_described_by_nvml(own_node):
    (own_node.root / "sys/bus/pci/devices" / GPU_ADDRESSES[7]).unlink()
    assert own_node.read() == [from_files(index) for index in range(8)]
    assert own_node.run("answer = nvidia.readers(machine)") == {}


def test_readers_follow_changes(node):
    code = "read = nvidia.readers(machine); before = read[3](); change('3 uncorrected_ecc 2'); answer = before, read[3](), read[4](), list(read)"
    before, after, other, indices = node.run(code)
    assert before == other == healthy(3).reading
    assert after.counters == {**before.counters, "uncorrected_ecc": 2}
    assert indices == list(range(8))


@pytest.mark.parametrize(("code", "why"), [(1, "GPU is lost"), (999, "Unknown Error")])
def test_a_reader_raises_once_its_gpu_is_lost(node, code, why):
    node.set(0, lost=code)
    answers = node.run(
        f"read = nvidia.readers(machine); read[3](); change('3 lost {code}')\n"
        "answer = {i: str(each) for i, each in within(20, read).items() if isinstance(each, Exception)}"
    )
    assert answers == {0: why, 3: why}
