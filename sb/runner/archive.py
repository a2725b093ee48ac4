"""The node-side code is sent as one archive, named by its hash, so both ends run the same version."""

from __future__ import annotations

import io
import marshal
import re
import sys
import zipfile
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from importlib.machinery import SourceFileLoader
from importlib.util import MAGIC_NUMBER, find_spec
from pathlib import Path

import sb
from sb.plan.plugins import source_files
from sb.runner.bootstrap import digest_of

_PACKAGE = Path(sb.__file__).parent
_NODE_SIDE = (
    "__init__.py",
    "errors.py",
    "masking.py",
    "text.py",
    "results/__init__.py",
    "results/findings.py",
    "results/records.py",
    "node/**/*.py",
    "node/*.csv",
    "benchmarks/**/*.py",
    "benchmarks/**/*.csv",
    "worker/**/*.py",
    "native/*/*",
)
_MAIN = b"import sys\nfrom sb.worker.rank import main\nmain(sys.argv[1:])\n"
# Every worker imports these, and compiling them would take longer than all else on a node's first contact.
_PRECOMPILED = re.compile(r"sb/(worker/|node/|results/|benchmarks/(harness|definition)/)?\w+\.py")
_UNCHECKED = (1).to_bytes(4, "little") + bytes(8)  # The folder's name stands for the source's hash (PEP 552).


@dataclass(frozen=True)
class Archive:
    digest: str
    files: dict[str, bytes]

    def zipped_for(self, python: str) -> bytes:
        """Return the zip file for a Python with this magic number. Most nodes have the code already."""
        is_like_ours = python == MAGIC_NUMBER.hex() and not sys.flags.optimize
        return self._with_bytecode if is_like_ours else self._source

    @cached_property
    def _source(self) -> bytes:
        return _zipped(self.files)

    @cached_property
    def _with_bytecode(self) -> bytes:
        return _zipped(self.files | dict(map(_bytecode, filter(_PRECOMPILED.fullmatch, self.files))))


def build_archive(modules: Iterable[str] = ()) -> Archive:
    """Pack the node-side code, and the source of those `modules` that belong to plug-ins."""
    paths = {
        f"sb/{path.relative_to(_PACKAGE)}": path for pattern in _NODE_SIDE for path in _PACKAGE.glob(pattern)
    }
    if nvml := find_spec("pynvml"):  # pure Python, and all that a node needs to talk to its driver
        paths["pynvml.py"] = Path(nvml.origin or "")
    for module in modules:
        if not module.startswith("sb."):
            paths |= source_files(module)
    files = {"__main__.py": _MAIN} | {name: paths[name].read_bytes() for name in sorted(paths)}
    return Archive(digest_of(files), files)


def _bytecode(name: str) -> tuple[str, bytes]:
    source = Path(name)
    code = SourceFileLoader(source.stem, str(_PACKAGE.parent / source)).get_code(source.stem)
    cached = f"{source.parent}/__pycache__/{source.stem}.{sys.implementation.cache_tag}.pyc"
    return cached, MAGIC_NUMBER + _UNCHECKED + marshal.dumps(code)


def _zipped(files: dict[str, bytes]) -> bytes:
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content in files.items():
            archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED)
    return buffer.getvalue()
