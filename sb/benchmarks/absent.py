"""SuperBench's benchmarks that sb lacks. Configs that name them still plan; their jobs fail as `setup`."""

from __future__ import annotations

_MODELS = """
    alexnet densenet121 densenet161 densenet169 densenet201 googlenet inception_v3 mnasnet0_5 mnasnet0_75
    mnasnet1_0 mnasnet1_3 mobilenet_v2 resnet18 resnet34 resnet50 resnet101 resnet152 resnext50_32x4d
    resnext101_32x8d wide_resnet50_2 wide_resnet101_2 shufflenet_v2_x0_5 shufflenet_v2_x1_0
    shufflenet_v2_x1_5 shufflenet_v2_x2_0 squeezenet1_0 squeezenet1_1 vgg11 vgg13 vgg16 vgg19 vgg11_bn
    vgg13_bn vgg16_bn vgg19_bn lstm bert-base bert-large gpt2-small gpt2-medium gpt2-large gpt2-xl
    llama2-7b llama2-13b llama2-70b mixtral-8x7b mixtral-8x22b
"""

_BY_SUBSTITUTE = {
    "gemm-flops": "directx-gpu-core-flops",
    "mem-bw": "directx-gpu-copy-bw",
    "gpu-stream": "directx-gpu-mem-bw",
    "mpi-collectives": "gpcnet-network-test gpcnet-network-load-test",
    "command": """
        ort-inference tensorrt-inference megatron-gpt megatron-deepseek-v2 megatron-deepseek-v2-lite
        fambench ort-models directx-gpu-encoding-latency
    """
    + " ".join(f"pytorch-{model}" for model in _MODELS.split()),
}

SUBSTITUTES = {name: substitute for substitute, names in _BY_SUBSTITUTE.items() for name in names.split()}


def why_absent(name: str) -> str:
    substitute = SUBSTITUTES[name]
    advice = "run its program with 'command'" if substitute == "command" else f"use '{substitute}' instead"
    return f"sb does not have SuperBench's '{name}'; {advice}"
