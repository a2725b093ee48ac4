"""Which adapter, GPU and NUMA node a rank of ib-traffic uses."""

from __future__ import annotations

import os
import subprocess
from dataclasses import dataclass

from sb.benchmarks.failures import SetupError, Unavailable
from sb.benchmarks.params import option
from sb.benchmarks.team import Place
from sb.benchmarks.tools.ib_fabric import fabric_adapters, own_adapter, ranks_on_the_node
from sb.node.machine import this_machine
from sb.node.nics import read_adapters
from sb.node.placement import visible_gpus
from sb.node.survey import read_topology
from sb.node.topology import Nic
from sb.results.records import ReturnCode
from sb.text import counted, last_lines, some

_LONE_RANKS_ADAPTER = "mlx5_0"  # SuperBench's default


@dataclass(frozen=True)
class DeviceParams:
    ib_dev: str = option(
        "",
        "The adapter, as shell text that may use $LOCAL_RANK. By default the rank's name in IB_DEVICES; "
        "or else a single rank takes mlx5_0, and several take one each of the fabric's.",
        role="tunable",
    )
    set_ib_devices: bool = option(
        False,
        "Ignore ib_dev: take the rank's name in IB_DEVICES, or else its adapter of the fabric.",
        role="tunable",
    )
    gpu_dev: str = option(
        "", "The GPU's number, as shell text; auto is the one nearest the adapter. Unset, no GPU is used."
    )
    numa_dev: str = option(
        "", "The NUMA node to run on, as shell text; by default the adapter's.", role="tunable"
    )


@dataclass(frozen=True)
class Memory:
    """Where one end keeps its buffer."""

    description: str
    flags: tuple[str, ...] = ()


def choose_adapter(params: DeviceParams, place: Place) -> Nic:
    adapters = {nic.name: nic for nic in read_adapters(this_machine()) if nic.ports}
    if not adapters:
        raise Unavailable("the node has no InfiniBand or RoCE adapter", ReturnCode.DEVICE_NOT_FOUND)
    ranks = ranks_on_the_node(place)
    if params.ib_dev and not params.set_ib_devices:
        name = _expand("ib_dev", params.ib_dev, place)
    elif listed := _names_in_ib_devices():
        name = own_adapter(listed, place)
    elif params.set_ib_devices or ranks > 1:
        name = own_adapter([nic.name for nic in fabric_adapters(list(adapters.values()), ranks)], place)
    else:
        name = _LONE_RANKS_ADAPTER
    if name not in adapters:
        raise SetupError(
            f"the node has no adapter {name}, only {some(adapters, 16)}; check ib_dev and IB_DEVICES",
            ReturnCode.DEVICE_NOT_FOUND,
        )
    return adapters[name]


def choose_numa_node(params: DeviceParams, place: Place) -> int | None:
    """The one that was asked for, if any."""
    return _number("numa_dev", params.numa_dev, place) if params.numa_dev else None


def choose_gpu_memory(params: DeviceParams, adapter: Nic, place: Place) -> Memory:
    if not params.gpu_dev:
        return Memory("host, since gpu_dev is not set")
    topology = read_topology(this_machine(), programs=False, kernel_log=False)[0]
    gpus = visible_gpus(topology.gpus, os.environ)
    if not gpus:
        raise Unavailable("gpu_dev is set, and the rank sees no GPU", ReturnCode.DEVICE_NOT_FOUND)
    if params.gpu_dev == "auto":
        nearest = next((nic.nearest_gpu for nic in topology.nics if nic.name == adapter.name), None)
        number = next((number for number, gpu in enumerate(gpus) if gpu.index == nearest), None)
        if number is None:
            raise SetupError(f"the GPU nearest {adapter.name} is unknown or hidden; give gpu_dev a number")
    else:
        number = _number("gpu_dev", params.gpu_dev, place)
        if number >= len(gpus):
            raise SetupError(
                f"gpu_dev asks for GPU {number}, counting from 0, of {counted(len(gpus), 'GPU')}",
                ReturnCode.DEVICE_NOT_FOUND,
            )
    runtime = "rocm" if gpus[number].vendor == "amd" else "cuda"
    return Memory(f"GPU {gpus[number].index}", (f"--use_{runtime}={number}",))


def _names_in_ib_devices() -> list[str]:
    """For ib-loopback the variable may hold numbers, which mean nothing here."""
    names = [entry.strip().partition(":")[0] for entry in os.environ.get("IB_DEVICES", "").split(",")]
    return names if all(name and not name.isdecimal() for name in names) else []


def _number(parameter: str, text: str, place: Place) -> int:
    word = _expand(parameter, text, place)
    if not word.isdecimal():
        raise SetupError(f"{parameter} gives '{word}' for rank {place.local_rank}, which is not a number")
    return int(word)


def _expand(parameter: str, text: str, place: Place) -> str:
    """The config field is itself shell text, as a prefix is."""
    shell = subprocess.run(
        ["bash", "--norc", "-c", f"printf '%s ' {text}"],
        env={**os.environ, "LOCAL_RANK": str(place.local_rank)},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        errors="replace",
    )
    words = shell.stdout.split()
    if shell.returncode or len(words) != 1:
        problem = f"{parameter} must give one word, and gives '{' '.join(words)}' for rank {place.local_rank}"
        raise SetupError(": ".join([problem, *last_lines(shell.stderr, 1)]))
    return words[0]
