"""Runs the GPU code on an offline machine, and leaves one archive. See docs/first-gpu.md.

Only the standard library is used until the wheels are unpacked.
"""

import argparse
import os
import sys
import tempfile
import time
from pathlib import Path

from tests.first_gpu import parts, wheels
from tests.first_gpu.driver import run_parts


def scratch_parent(fallback):
    """Hardened machines forbid running programs and loading libraries from their temporary folders."""
    usual = tempfile.gettempdir()
    return fallback if os.statvfs(usual).f_flag & os.ST_NOEXEC else usual


def environment(scratch):
    """All that is written goes to the scratch folder, so the machine is left as it was."""

    def before(name, *folders):
        return os.pathsep.join(filter(None, [*map(str, folders), os.environ.get(name)]))

    # The first would have each process compile torch anew, and the others change what pytest does.
    dropped = ("PYTHONDONTWRITEBYTECODE", "PYTEST_ADDOPTS", "PYTEST_PLUGINS", "PYTEST_XDIST_WORKER", "CI")
    return {
        **{name: value for name, value in os.environ.items() if name not in dropped},
        "PATH": before("PATH", scratch / "bin") + ":/usr/sbin:/sbin",
        "PYTHONPATH": before("PYTHONPATH", parts.CHECKOUT, scratch / "site"),
        "PYTHONPYCACHEPREFIX": str(scratch / "bytecode"),
        "PYTHONUNBUFFERED": "1",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "SB_STATE_DIR": str(scratch),
        "SB_CACHE": str(scratch),
        "XDG_CACHE_HOME": str(scratch / "cache"),
        "CUDA_CACHE_PATH": str(scratch / "cache/cuda"),
        "TRITON_CACHE_DIR": str(scratch / "cache/triton"),
        "TORCHINDUCTOR_CACHE_DIR": str(scratch / "cache/inductor"),
        "HF_HUB_OFFLINE": "1",
        "COLUMNS": "160",
    }


def read_arguments():
    limits = ", ".join(f"{name} ({parts.SECONDS[name]} s)" for name in parts.CHOICES)
    parser = argparse.ArgumentParser(prog="python3 -m tests.first_gpu", description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"by default all: {limits}")
    parser.add_argument("--wheels", type=Path, default=wheels.FOLDER, help="what `make gpu-wheels` collected")
    parser.add_argument("--output-dir", type=Path, default=Path("outputs"), help="where the archive goes")
    parser.add_argument("-k", metavar="WORDS", help="which tests, as for pytest; by default 'not slow'")
    given = parser.parse_args()
    if unknown := [name for name in given.parts if name not in parts.CHOICES]:
        parser.error(f"there is no part '{unknown[0]}'; choose from {', '.join(parts.CHOICES)}")
    try:
        given.output_dir.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=given.output_dir).close()
    except OSError as error:
        parser.error(f"--output-dir: cannot write to {given.output_dir}: {error.strerror}")
    return given


def main():
    given = read_arguments()
    archive = given.output_dir.absolute() / f"first-gpu-{time.strftime('%Y-%m-%d_%H-%M-%S')}.tar.gz"
    # A short name, because sb's sockets lie under it.
    with tempfile.TemporaryDirectory(prefix="sb-", dir=scratch_parent(archive.parent)) as name:
        scratch = Path(name)
        chosen = parts.chosen(given.parts or parts.CHOICES, given.wheels.absolute(), scratch, given.k)
        return run_parts(chosen, scratch / "out", archive, environment(scratch))


if __name__ == "__main__":
    if sys.version_info < (3, 10):  # noqa: UP036 - the machine's Python is not ours to choose
        sys.exit(f"sb needs Python 3.10 or later, and {sys.executable} is {sys.version.split()[0]}")
    sys.exit(main())
