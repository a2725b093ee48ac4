from contextlib import ExitStack
from pathlib import Path

import pytest

from sb.benchmarks.native.program import NativeParams, started
from tests.support.cli import need_program
from tests.support.in_process import AllInProcessSb
from tests.support.sysroots import GPU_ADDRESSES


@pytest.fixture
def sb(sb):
    return AllInProcessSb(sb.folder, sb.env, sb.started)


@pytest.fixture
def cuda(sb, gpu_node):
    """The eight GPUs of `gpu_node`, played by the stand-in for CUDA. Gives the environment, to vary it."""
    need_program("g++")
    sb.env.update(
        CUDA_HOME=str(Path(__file__).parent / "cuda"),
        FAKE_PCI=",".join(GPU_ADDRESSES),
        ASAN_OPTIONS="detect_leaks=0:quarantine_size_mb=1:max_malloc_fill_size=0",
    )
    return sb.env


@pytest.fixture
def start(cuda, monkeypatch):
    """Starts a program on the stand-in with these variables, for a test to talk to it directly."""
    with ExitStack() as stack:

        def start(part, **variables):
            for name, value in {**cuda, **variables}.items():
                monkeypatch.setenv(name, value)
            return stack.enter_context(started(part, "cuda", NativeParams()))

        yield start
