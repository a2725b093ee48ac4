import json
import os
import time

import pytest

from sb.node.machine import Machine
from sb.node.memory import read_memory_modules
from sb.node.sections import superbench_sections
from sb.node.topology import Disk, FileSystem, Gpu, Nic, NumaNode, PciDevice, Platform, Port, Socket, Topology

GIB = 2**30
FILES = {
    "proc/version": "Linux version 5.15.0",
    "proc/modules": "ib_core 393216 2 rdma_cm,mlx5_ib, Live 0x0 (OE)\nwmi 32768 0 - Live 0x0",
    "proc/mounts": "/dev/nvme0n1p1 / ext4 rw,relatime 0 0\ntmpfs /my\\040disk tmpfs rw 0 0",
    "proc/cpuinfo": "vendor_id\t: AuthenticAMD\nmodel\t\t: 49\nflags\t\t: fpu sse\n\nmodel\t\t: 1",
    "proc/sys/kernel/ostype": "Linux",
    "proc/sys/kernel/hostname": "node1",
    "proc/sys/kernel/osrelease": "5.15.0",
    "proc/sys/kernel/version": "#1 SMP",
    "proc/sys/kernel/arch": "x86_64",
    "sys/devices/system/memory/block_size_bytes": "8000000",
    **{f"sys/devices/system/memory/memory{index}/state": "online" for index in range(12)},
    "sys/block/nvme0n1/queue/logical_block_size": "512",
    "sys/block/nvme0n1/queue/physical_block_size": "4096",
    "sys/block/nvme0n1/nvme0n1p1/size": "1048576",
    "sys/class/block/nvme0n1p1/size": "1048576",
    "sys/class/block/nvme0n1p1/start": "2048",
    "sys/class/net/ib0/flags": "0x1002",
    "sys/module/nvidia_peermem/version": "550.90",
}
PROGRAMS = {
    "lscpu": "echo 'L3 cache: 32 MiB'",
    "docker": r"printf 'Client:\n Version: 24.0.7\n\nServer:\n Version: 24.0.5\n'",
    "dmidecode": r"printf 'Handle 0x1\nProcessor Information\n\tMax Speed: 3300 MHz\n'",
    "lsvmbus": "echo 'VMBUS ID  2: Synthetic mouse'",
    "nvme": "echo '/dev/nvme0n1 S1 Disk 1 140.85  GB / 960.20  GB 512 B'",
    "ibstat": r"printf 'CA one\n\tCA type: MT4123\n'",
    "ibv_devinfo": r"printf 'hca_id:\tmlx5_0\n\tfw_ver:\t20.31\n'",
    "ofed_info": "echo MLNX_OFED_LINUX-5.4-1.0.3.0:",
    "lspci": 'echo "lspci $*"',
    "nvidia-smi": "[ $1 = topo ] && printf '\\tGPU0\\n' || echo '<log><attached_gpus>2</attached_gpus></log>'",
    "nvidia-container-runtime": "echo runc version 1.0.1",
    "nv-fabricmanager": "echo Fabric Manager version is : 550.90",
    "rocm-smi": """case $1 in -a) echo '{"card0": {"GPU ID": "0x738c"}, "system": {}}';;
        --showmeminfo) echo '{"card0": {"VRAM Total Memory (B)": "34"}}';; *) echo weights;; esac""",
}


class LiveMachine(Machine):
    live = True


def node(vendor="nvidia", product="Virtual Machine"):
    port = Port(1, "ACTIVE", "LinkUp", "InfiniBand", 200.0)
    return Topology(
        platform=Platform(manufacturer="Microsoft Corporation", product=product),
        sockets=[Socket(index, "EPYC 7V12", cores=48, threads=96) for index in range(2)],
        numa_nodes=[NumaNode(0, "0-191")],
        pci=[PciDevice("0000:c1:00.0", None, "10de", "1af1", "0680")],
        gpus=[Gpu(index, vendor) for index in range(2)],
        nics=[Nic("mlx5_0", None, "MT4123", "mlx5_core", "20.31", interfaces=["ib0"], ports=[port])],
        disks=[Disk("nvme0n1", 960197124096, "Direct Disk", rotational=False)],
        file_systems=[FileSystem("/", "/dev/nvme0n1p1", "ext4", 992 * GIB + 1, 2 * GIB)],
    )


def put(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text + "\n")


def install(machine, scripts):
    for name, script in scripts.items():
        put(machine.root, {f"bin/{name}": f'#!/bin/sh\necho "{name} $*" >> {machine.root}/calls\n{script}'})
        (machine.root / "bin" / name).chmod(0o755)


def calls(machine):
    return sorted(line.strip() for line in machine.read("calls").splitlines())


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Made-up files, and a stand-in for every program."""
    machine = LiveMachine(tmp_path)
    put(tmp_path, FILES)
    install(machine, PROGRAMS)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    return machine


def test_without_programs_none_is_run_or_missed(machine):
    found = superbench_sections(machine, node(), programs=False)
    assert list(found) == ["System", "CPU", "Memory", "Storage", "Network", "PCIe", "Accelerator"]
    assert (calls(machine), machine.unread) == ([], {})
    assert found["System"]["kernel_parameters"] is None
    assert found["PCIe"] == {"pcie_topo": None, "pcie_info": None}


def test_a_captured_root_gives_what_files_can(machine):
    captured = Machine(machine.root)
    found = superbench_sections(captured, node(), programs=True)
    assert calls(machine) == []
    assert captured.unread["lscpu"] == "is not part of a captured /sys and /proc"
    assert found["System"]["uname"] == "Linux node1 5.15.0 #1 SMP x86_64 x86_64 x86_64 GNU/Linux"
    assert found["System"]["kernel_modules"] == [
        {"Module": "ib_core", "Size": "393216", "Used": "2", "by": "rdma_cm,mlx5_ib"},
        {"Module": "wmi", "Size": "32768", "Used": "0"},
    ]
    labels = ["CPU(s)", "Thread(s) per core", "Core(s) per socket", "Model", "Flags", "NUMA node0 CPU(s)"]
    assert [found["CPU"][label] for label in labels] == ["192", "2", "48", "49", "fpu sse", "0-191"]
    assert (found["Memory"]["block_size"], found["Memory"]["total_capacity"]) == ("128M", "1.5G")
    assert found["Network"]["nic"] == [
        {
            "logical_name": "ib0",
            "disabled": True,
            "model": "MT4123",
            "description": "InfiniBand interface",
            "driver": "mlx5_core",
            "firmware": "20.31",
            "speed": "200 Gbit/s",
        }
    ]


def test_storage(machine):
    storage = superbench_sections(machine, node(), programs=True)["Storage"]
    shared = {"Rotational": "0", "Block_size": "Sector size (logical/physical): 512 bytes / 4096 bytes"}
    assert storage == {
        "file_system": [
            {
                "Filesystem": "/dev/nvme0n1p1",
                "Type": "ext4",
                "Size": "993G",
                "Avail": "2.0G",
                "Mounted": "/",
                "Block_size": str(os.statvfs("/").f_bsize),
                "4k_alignment": "1 aligned",
            }
        ],
        "block_device": [
            {"NAME": "nvme0n1", "SIZE": "894.3G", "MODEL": "Direct Disk", "Nvme_usage": "140.85GB", **shared},
            {"NAME": "nvme0n1p1", "SIZE": "512M", **shared},
        ],
        "mapping_bwtween_filesystem_and_blockdevice": "/dev/nvme0n1p1 on / type ext4 (rw,relatime)\ntmpfs on /my disk type tmpfs (rw)",
    }


def test_an_empty_root_gives_nulls_with_reasons(tmp_path):
    machine = Machine(tmp_path)
    found = superbench_sections(machine, Topology(), programs=True)
    assert set(found["CPU"].values()) == set(found["Memory"].values()) == {None}
    assert found["System"]["os"] is found["System"]["kernel_parameters"] is None
    assert {"kernel build", "kernel parameters", "kernel modules", "mounts", "uname"} <= set(machine.unread)


def test_kernel_parameters_leave_out_secrets_triggers_and_what_would_block(machine):
    top = machine.root / "proc/sys"
    hidden = ["vm/stat_refresh", "vm/drop_caches", "net/ipv4/tcp_fastopen_key", "net/lo/stable_secret"]
    put(top, dict.fromkeys([*hidden, "fs/binfmt_misc/status", "net/eth0.7/forwarding"], "1"))
    (top / "vm/drop_caches").chmod(0o200)
    os.mkfifo(top / "vm/blocks")
    found = superbench_sections(machine, node(), programs=True)["System"]["kernel_parameters"]
    assert found["kernel.hostname"] == "node1"
    assert [name for name in found if not name.startswith("kernel.")] == ["net.eth0/7.forwarding"]


def test_programs_run_at_once(machine):
    install(machine, {name: f"/bin/sleep 0.5; {script}" for name, script in PROGRAMS.items()})
    started = time.monotonic()
    found = superbench_sections(machine, node(), programs=True)
    assert time.monotonic() - started < 0.5 * len(calls(machine)) / 2
    assert machine.unread == {}
    assert found["CPU"] == {"L3 cache": "32 MiB", "Max Speed": "3300 MHz", "Current Speed": ""}
    assert found["System"]["vmbus"] == {"VMBUS ID  2": "Synthetic mouse"}
    assert found["PCIe"] == {"pcie_topo": "lspci -t -vvv", "pcie_info": "lspci -vvv"}
    assert found["Accelerator"] == {
        "gpu_count": "2",
        "nvidia_info": {"attached_gpus": "2"},
        "topo": "\tGPU0",
        "nvidia-container-runtime_version": "runc version 1.0.1",
        "nvidia-fabricmanager_version": "Fabric Manager version is : 550.90",
        "nv_peer_mem_version": "550.90",
    }


def test_programs_for_absent_hardware_are_not_run(machine):
    assert superbench_sections(machine, Topology(), programs=True)["Accelerator"] == {}
    assert calls(machine) == ["docker --host unix:///var/run/docker.sock version", "lscpu"]


def test_amd_cards_have_their_memory_merged_in(machine):
    assert superbench_sections(machine, node("amd"), programs=True)["Accelerator"] == {
        "gpu_count": 2,
        "rocm_info": {"card0": {"GPU ID": "0x738c", "VRAM Total Memory (B)": "34"}, "system": {}},
        "topo": "weights",
    }


def test_failing_programs_leave_null_or_what_they_printed(machine):
    machine.deadline = 1.5
    scripts = {
        "ibstat": PROGRAMS["ibstat"] + "; echo 'ibpanic: stat failed' >&2; exit 255",
        "docker": r"printf 'Client:\n Version: 24.0.7\n'; echo 'Cannot connect' >&2; exit 1",
        "lscpu": "echo broken; exit 1",
        "ofed_info": "exec /bin/sleep 30",
        "nvidia-smi": "echo '<log>'",
    }
    install(machine, scripts)
    (machine.root / "bin/nvidia-container-runtime").unlink()
    found = superbench_sections(machine, node(), programs=True)
    assert found["Network"]["ib"]["ib_device_status"] == {"CA one": {"CA type": "MT4123"}}
    assert found["System"]["docker"] == {"docker_client_version": "24.0.7", "docker_daemon_version": None}
    assert found["CPU"]["Model name"] == "EPYC 7V12"
    assert found["Network"]["ofed_version"] is found["Accelerator"]["nvidia_info"] is None
    assert found["Accelerator"]["nvidia-container-runtime_version"] is None
    assert machine.unread.pop("nvidia-smi -q").startswith("its output cannot be understood")
    assert machine.unread == {
        "ibstat": "ibstat failed: ibpanic: stat failed",
        "docker": "docker failed: Cannot connect",
        "lscpu": "lscpu failed: broken",
        "ofed_info": "ofed_info gave no answer within 1.5 s",
        "nvidia-container-runtime": "nvidia-container-runtime is not installed",
    }


@pytest.mark.parametrize(
    ("name", "vendor"),
    [
        ("v0.4.0/Azure-NDv4-A100/sysinfo.json", "nvidia"),
        ("v0.2.1/V100/sysinfo-v100.json", "nvidia"),
        ("v0.2.1/HPE-MI100/sysinfo-mi100.json", "amd"),
    ],
)
def test_agrees_with_a_published_file(machine, corpus, name, vendor):
    published = json.loads((corpus / "superbench/published" / name).read_text())
    put(machine.root, {"dmi": published["System"]["dmidecode"]})
    install(machine, {"dmidecode": f"/bin/cat {machine.root}/dmi"})
    topology = node(vendor, published["System"]["system_product"])
    topology.memory_modules = read_memory_modules(machine, programs=True)
    found = superbench_sections(machine, topology, programs=True)

    assert set(found) == set(published)
    for section in set(published) - {"CPU"}:
        assert set(found[section]) == set(published[section])
    assert set(found["Network"]["ib"]) == set(published["Network"]["ib"])
    for section, key in [("Storage", "file_system"), ("System", "kernel_modules")]:
        assert set().union(*found[section][key]) == set().union(*published[section][key])
    assert set().union(*found["Storage"]["block_device"]) >= set().union(
        *published["Storage"]["block_device"]
    )
    assert set(superbench_sections(machine, topology, programs=False)["CPU"]) <= set(published["CPU"])
    for key in ("Max Speed", "Current Speed"):
        assert found["CPU"][key] == published["CPU"][key]
    # Of a count that repeats, one published file has a list and another has text.
    assert found["Memory"]["channels"] in (published["Memory"]["channels"], [published["Memory"]["channels"]])
    for key in ("type", "clock_frequency"):
        assert found["Memory"][key] == published["Memory"][key]
    assert found["Memory"]["model"] == published["Memory"]["model"].removesuffix(" None")
