import pytest

from sb.node.gpus import count_gpus

NVIDIA = {"dev/nvidia0": "", "dev/nvidia1": "", "dev/nvidiactl": "", "dev/nvidia-uvm": ""}
KFD = "sys/class/kfd/kfd/topology/nodes"
AMD = {"dev/kfd": "", f"{KFD}/0/properties": "simd_count 0\n", f"{KFD}/1/properties": "x 1\nsimd_count 480\n"}


def card(vendor, kind, bus=1):
    folder = f"sys/bus/pci/devices/0000:0{bus}:00.0"
    return {f"{folder}/vendor": vendor, f"{folder}/class": kind}


@pytest.mark.parametrize(
    ("files", "environ", "count"),
    [
        ({}, {}, 0),
        (NVIDIA, {}, 2),
        (AMD, {}, 1),
        (NVIDIA, {"CUDA_VISIBLE_DEVICES": "1"}, 1),
        (NVIDIA, {"CUDA_VISIBLE_DEVICES": ""}, 0),
        (NVIDIA, {"CUDA_VISIBLE_DEVICES": "0,2,-1,1"}, 2),  # the example in CUDA's guide
        (card("0x10de", "0x030200"), {}, 1),  # its driver is dead
        (
            {"dev/nvidia0": "", **card("0x10de", "0x030200"), **card("0x10de", "0x030200", 2)},
            {},
            2,
        ),  # one is lost
        (
            {
                ".dockerenv": "",
                "dev/nvidia0": "",
                **card("0x10de", "0x030200"),
                **card("0x10de", "0x030200", 2),
            },
            {},
            1,
        ),
        (card("0x1a03", "0x030000"), {}, 0),  # the BMC's display
    ],
)
def test_count(tmp_path, files, environ, count):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert count_gpus(tmp_path, environ) == count
