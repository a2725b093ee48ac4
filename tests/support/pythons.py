"""Other Pythons for nodes to use."""

import shutil
import sys
from pathlib import Path

import pytest

from tests.support.cli import need, need_program

OPEN_MPI_5 = Path(__file__).parents[2] / ".venv-openmpi5"


def with_open_mpi(version):
    if version == 5:
        need(OPEN_MPI_5.is_dir(), "Open MPI 5, which `make test` installs")
        return OPEN_MPI_5 / "bin" / "python"
    need_program("mpirun")
    return Path(sys.executable)


def of_version(version):
    candidates = [
        *Path("~/.pyenv/versions").expanduser().glob(f"{version}.*/bin/python"),
        shutil.which(f"python{version}"),
    ]
    return next(filter(None, candidates), None) or pytest.skip(f"needs Python {version}")
