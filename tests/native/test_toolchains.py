"""The GPU sources through the vendors' real compilers. `make test-toolchains` fetches what they need."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

from sb.benchmarks.native import build
from sb.shipped import data_folder
from tests.support import sysroots
from tests.support.cli import entry, need, need_program

pytestmark = pytest.mark.toolchain

LIBRARIES = Path(__file__).parents[2] / ".venv" / "gpu-libraries"
FOR_AMD = {**os.environ, "HIP_PLATFORM": "amd"}


def run(*command, env=None):
    done = subprocess.run(command, env=env, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "warning:" not in done.stderr.replace("clang: warning:", ""), done.stderr
    return done.stdout


def installed(folder, kind, targets, *options):
    """By the images' own step."""
    need_program("cmake")
    script = data_folder("dockerfiles") / "build-native"
    run("sh", script, kind, build.SOURCES, folder, *options, env={**os.environ, "GPU_TARGETS": targets})
    return folder / "bin"


def starts_and_finds_no_gpu(sb, folder):
    """With a card on the bus and no driver, as far as a real program gets here."""
    benchmarks = {name: entry({"bin_dir": str(folder)}) for name in ("cpu-stream", "mem-bw", "gemm-flops")}
    on_the_cpu, *on_gpus = sb.run(benchmarks, "--smoke").expect(1).jobs.values()
    assert on_the_cpu["status"] == "ok"
    assert all("no GPU can be opened (GetDeviceCount failed" in job["reason"] for job in on_gpus)


@pytest.fixture
def cublaslt():
    if not shutil.which("nvcc"):
        pytest.skip("needs nvcc")
    return need(next(LIBRARIES.glob("nvidia/cu13"), None), "cuBLASLt")


def test_nvcc_builds_for_ampere_hopper_and_blackwell(sb, gpu_node, cublaslt):
    folder = installed(sb.folder, "cuda", "80 90 100", f"-DCMAKE_PREFIX_PATH={cublaslt}")
    sb.env["CUDA_VISIBLE_DEVICES"] = "99"
    starts_and_finds_no_gpu(sb, folder)


def test_a_node_builds_with_nvcc_and_the_library_that_came_with_torch(tmp_path, monkeypatch, cublaslt):
    monkeypatch.syspath_prepend(LIBRARIES)
    command = build.command_for("gemm", "cuda", Path(shutil.which("nvcc")))
    command.remove("-arch=all-major")  # which takes a minute, and the test above covers
    run(*command, "-o", tmp_path / "sb-gemm")
    assert build.source_hash() in run(tmp_path / "sb-gemm")


def test_hipcc_builds_for_mi200(sb):
    need_program("hipcc")
    folder = installed(sb.folder, "rocm", "gfx90a", "-DSB_WITHOUT_BLAS=ON")
    sb.env.update(SB_SYSROOT=str(sysroots.amd(sb.folder / "root")), HIP_VISIBLE_DEVICES="99")
    starts_and_finds_no_gpu(sb, folder)


def test_the_calls_to_rocblas_compile():
    headers = need(next(LIBRARIES.glob("rocblas/usr/include"), None), "rocBLAS's headers")
    flags = [
        "--offload-arch=gfx90a",
        "-std=c++17",
        "-Wall",
        "-DSB_ROCBLAS",
        f"-I{build.SOURCES}",
        f"-isystem{headers}",
    ]
    run(
        need_program("hipcc"),
        *flags,
        "-x",
        "hip",
        "-fsyntax-only",
        build.SOURCES / "gemm/rocblas.cu",
        env=FOR_AMD,
    )
