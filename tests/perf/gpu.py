"""sb's GPU instruments beside torch and the memory's rated bandwidth. It needs a GPU.

python -m tests.perf.gpu
"""

import sys
import time
from functools import partial

import torch

from tests.perf.ratio import compare_rates, measured

SIDE = 8192
BYTES = 1 << 30
SOAK = 5


def seconds_per_call(work):
    """As hot as sb's own measurement."""

    def batch():
        start = time.perf_counter()
        for _ in range(20):
            work()
        torch.cuda.synchronize()
        return (time.perf_counter() - start) / 20

    end = time.monotonic() + SOAK
    while time.monotonic() < end:
        batch()
    return sorted(batch() for _ in range(11))[5]


def our_gemm(name):
    precision = f"{name}_{'xdlops' if torch.version.hip else 'tc'}"
    parameters = {"m": SIDE, "n": SIDE, "k": SIDE, "precision": precision, "soak": SOAK}
    return measured("gemm-flops", parameters)[f"{precision}_flops"] / 1e3


def torch_gemm(dtype):
    """The best of its layouts."""
    a, b, out = (torch.randn(SIDE, SIDE, device="cuda", dtype=dtype) for _ in range(3))
    pairs = [(a, b), (a, b.T), (a.T, b)]
    return 2 * SIDE**3 / min(seconds_per_call(partial(torch.matmul, *pair, out=out)) for pair in pairs) / 1e12


def our_copy(kind):
    return measured("mem-bw", {"mem_type": kind, "size": BYTES})[f"{kind.replace('to', '2')}_bw"]


def torch_copy(kind):
    def buffer(side):
        data = torch.randint(256, (BYTES,), dtype=torch.uint8)
        return data.pin_memory() if side == "h" else data.cuda()

    source, target = buffer(kind[0]), buffer(kind[-1])
    moved = 2 * BYTES if kind == "dtod" else BYTES
    return moved / seconds_per_call(partial(target.copy_, source, non_blocking=True)) / 1e9


def share_of_rated():
    values = measured("gpu-stream", {"size": BYTES})
    return max(value for name, value in values.items() if "TRIAD" in name and name.endswith("_ratio"))


if __name__ == "__main__":
    if not torch.cuda.is_available():
        sys.exit("this needs a GPU")
    compare = partial(compare_rates, rounds=3)
    held = [
        compare(
            f"{name} GEMM",
            partial(our_gemm, name),
            partial(torch_gemm, dtype),
            "torch",
            least=0.98,
            unit="TFLOPS",
        )
        for name, dtype in {"fp16": torch.float16, "bf16": torch.bfloat16}.items()
    ]
    held += [
        compare(f"{kind} copy", partial(our_copy, kind), partial(torch_copy, kind), "torch", least=0.98)
        for kind in ("htod", "dtoh", "dtod")
    ]
    held.append(compare("device triad", share_of_rated, lambda: 100, "rated", least=0.88, unit="%"))
    sys.exit(0 if all(held) else 1)
