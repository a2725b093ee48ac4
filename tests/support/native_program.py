"""A stand-in for sb-gemm, sb-gpu and sb-cpu. It does no work, and reports the times of a node of A100s.

It speaks the protocol of sb/native/core/protocol.h. `gpu_fleet` installs it, with the sources' hash filled in.
GPU_SPEEDS names a JSON file with each GPU's speed in arithmetic, by its PCI address; 1 is healthy.
"""

import json
import os
import random
import sys
import time

SOURCE_HASH = "filled in when installed"
A100 = {
    "model": "NVIDIA A100-SXM4-40GB",
    "target": "sm_80",
    "multiprocessors": 108,
    "memory_khz": 1215000,
    "memory_bus_bits": 5120,
}
TERA_OPERATIONS = {"fp16": 280, "bf16": 266, "tf32": 128, "int8": 470, "fp64": 18.9}  # on the matrix units
PLAIN_TERA_OPERATIONS = {"fp16": 33.8, "fp32": 18.4, "fp64": 9.0}
BYTES_A_SECOND = {"host": 25e9, "within": 660e9, "between": 270e9, "cpu": 40e9}
LOADS, SECONDS_A_LOAD = 1 << 20, 110e-9


def seconds_a_call(work, settings, speeds):
    if work in ("gemm", "burn"):
        name = "tf32" if settings["arithmetic"] == "tf32" else settings["a"]
        rate = (TERA_OPERATIONS if settings["matrix_units"] == "1" else PLAIN_TERA_OPERATIONS)[name] * 1e12
        operations = 2 * int(settings["m"]) * int(settings["n"]) * int(settings["k"])
        return operations / rate / speeds[int(settings["gpu"])]
    if work == "copy":
        ends = {settings["from"], settings["to"]}
        route = "host" if "-1" in ends else "within" if len(ends) == 1 else "between"
        return int(settings["bytes"]) / BYTES_A_SECOND[route]
    if work == "read":
        return int(settings["bytes"]) / BYTES_A_SECOND["cpu"]
    return {"chase": LOADS * SECONDS_A_LOAD, "patterns": 0.06}[work]


def answers(requests):
    with open(os.environ["GPU_SPEEDS"]) as file:
        gpus = list(json.load(file).items())
    if visible := os.environ.get("CUDA_VISIBLE_DEVICES"):
        gpus = [gpus[int(index)] for index in visible.split(",")]
    yield {"source": SOURCE_HASH}
    for verb, *words in map(str.split, requests):
        if verb == "gpus":
            yield {"gpus": [{**A100, "pci": address} for address, _ in gpus]}
        elif verb == "open":
            work, settings = words[0], dict(word.split("=") for word in words[1:])
            seconds = seconds_a_call(work, settings, [speed for _, speed in gpus]) * random.gauss(1, 0.004)
            yield {"algorithm": "made up", "bytes": int(settings.get("bytes", 0)), "loads": LOADS}
        elif verb == "run":
            if work == "burn":  # sb ends a burn by its own clock.
                time.sleep(int(words[0]) * seconds)
            yield {"seconds": int(words[0]) * seconds * random.gauss(1, 0.001)}
        else:
            assert verb == "check", verb
            yield {"wrong": 0, "of": 1}


if __name__ == "__main__":
    for answer in answers(sys.stdin):
        print(json.dumps(answer), flush=True)
