"""A part is the piece of a cluster that a finding is about. Stored files hold its name."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

PartKind = Literal[
    "node", "gpu", "gpu-link", "rank", "nic", "network", "nvlink", "other",
    "switch", "uplinks", "spine", "groups", "path", "rack", "group", "domain", "storage",
]  # fmt: skip

_WITHOUT_IDS = {
    "gpu": "all GPUs",
    "rank": "all ranks",
    "nic": "all adapters",
    "nvlink": "NVLink",
    "groups": "links between groups",
}


@dataclass(frozen=True)
class Part:
    kind: PartKind
    ids: tuple[str, ...] = ()  # A device without any stands for all of the node's.
    rail: str | None = None  # the adapter through which a part of the fabric is slow

    def __str__(self) -> str:
        listed = " and ".join(filter(None, [", ".join(self.ids[:-1]), *self.ids[-1:]]))
        names = {
            "gpu": f"GPUs {listed}" if len(self.ids) > 1 else f"GPU {listed}",
            "gpu-link": f"GPUs {listed}",
            "rank": f"rank {listed}",
            "switch": f"switch {listed}",
            "uplinks": f"uplinks of {listed}",
            "domain": f"NVLink domain {listed}",
            "rack": f"nodes of {listed}",
        }
        name = names.get(self.kind, listed) if self.ids else _WITHOUT_IDS.get(self.kind, self.kind)
        return f"{name} ({self.rail})" if self.rail else name


NODE, NETWORK, NVLINK, CPU = Part("node"), Part("network"), Part("nvlink"), Part("other", ("CPU",))
