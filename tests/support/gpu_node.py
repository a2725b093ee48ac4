import os
from dataclasses import dataclass
from pathlib import Path

from tests.support.nvml import StandIn
from tests.support.sysroots import put

CPUS = sorted(os.sched_getaffinity(0))


@dataclass
class GpuNode:
    root: Path
    nvml: StandIn

    def put(self, files):
        put(self.root, files)

    def pci(self, address):
        return (self.root / "sys/bus/pci/devices" / address).resolve()
