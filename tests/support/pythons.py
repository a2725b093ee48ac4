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
    return _found(version) or pytest.skip(f"needs Python {version}")


def oldest():
    """The oldest that nodes may have, if it is here."""
    return _found("3.9") or sys.executable


def _found(version):
    candidates = Path("~/.pyenv/versions").expanduser().glob(f"{version}.*/bin/python")
    return next(candidates, None) or shutil.which(f"python{version}")
