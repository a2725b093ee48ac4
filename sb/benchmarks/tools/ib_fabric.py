"""Which adapters make up the GPUs' fabric, as against storage and management.

An adapter is never passed over for its own state or rate. That would put a sound storage adapter in the
place of a broken one, and pass the node.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from sb.benchmarks.failures import Unavailable
from sb.benchmarks.team import Place
from sb.node.locality import path_to_root
from sb.node.machine import this_machine
from sb.node.survey import read_topology
from sb.node.topology import Gpu, Nic
from sb.results.records import ReturnCode
from sb.text import some


def ranks_on_the_node(place: Place) -> int:
    return place.ranks_per_node * place.turns


def fabric_adapters(adapters: Sequence[Nic], ranks: int) -> list[Nic]:
    """In natural order. There may be more than `ranks`, or fewer."""
    kept = _of_the_commoner_link_layer([nic for nic in adapters if not _manages_nvswitches(nic)])
    for narrow in (_nearest_the_gpus, _of_the_commonest_board):
        # What serves most ranks is the fabric. If it is short of an adapter, that has to show.
        if len(kept) > ranks and len(fewer := narrow(kept)) > ranks / 2:
            kept = fewer
    return kept


def own_adapter(names: Sequence[str], place: Place) -> str:
    if place.local_rank >= len(names):
        raise Unavailable(
            f"no adapter is left for rank {place.local_rank} among {some(names, 16) or 'none'}; "
            "find the missing one, lower proc_num, or name them in IB_DEVICES",
            ReturnCode.DEVICE_NOT_FOUND,
        )
    return names[place.local_rank]


def _manages_nvswitches(nic: Nic) -> bool:
    """As on HGX B200. Only root may read this, and otherwise their place on the bus tells."""
    return "SW_MNG" in this_machine().read(f"sys/class/infiniband/{nic.name}/device/vpd")


def _of_the_commoner_link_layer(adapters: list[Nic]) -> list[Nic]:
    infiniband = [nic for nic in adapters if any(port.link_layer == "InfiniBand" for port in nic.ports)]
    return max(infiniband, [nic for nic in adapters if nic not in infiniband], key=len)


def _nearest_the_gpus(adapters: list[Nic]) -> list[Nic]:
    """Those that share the most PCIe bridges with some GPU."""
    topology = read_topology(this_machine(), programs=False, kernel_log=False)[0]
    devices = {device.address: device for device in topology.pci}

    def above(part: Gpu | Nic) -> set[str]:
        return {device.address for device in path_to_root(part.pci, devices)}

    nearest: set[str] = set()
    for gpu in topology.gpus:
        shared = {nic.name: len(above(gpu) & above(nic)) for nic in adapters}
        nearest.update(name for name, count in shared.items() if 0 < count == max(shared.values()))
    return [nic for nic in adapters if nic.name in nearest]


def _of_the_commonest_board(adapters: list[Nic]) -> list[Nic]:
    """Of equally common ones, that which has the fastest port."""
    boards: dict[str | None, list[Nic]] = defaultdict(list)
    for nic in adapters:
        boards[this_machine().read(f"sys/class/infiniband/{nic.name}/board_id") or nic.model].append(nic)
    return max(
        boards.values(),
        key=lambda nics: (len(nics), max(port.rate or 0 for nic in nics for port in nic.ports)),
    )
