# Floors for each machine type. The first type whose `gpu` matches the GPU's name applies.
#
# None of these was measured with sb, so each only warns, unless the shortfall is gross. In a site's own file a
# floor without `measured_with` rejects.
#
# `memory` is the rated bandwidth of the GPU's memory in GB/s, from its vendor's data sheet.
#
# Sources:
#   SuperBench  Microsoft's published results, v0.4.0 (means over 1,939 and 729 A100 nodes) and v0.2.1, less 10%
#   Azure       the floors of Azure/azurehpc-health-checks
#   DCGM        the floors of NVIDIA/DCGM's diagnostic
#   AMD         ROCm/system-acceptance-docs
#   mamf        stas00/ml-engineering's best GEMM shapes, less 30%, since one fixed shape under sustained load is slower
var:
  - &host_copy_gen4 {metrics: 'mem-bw/(h2d|d2h)_bw', least: 21, measured_with: Azure}
  - &host_copy_gen5 {metrics: 'mem-bw/(h2d|d2h)_bw', least: 48, measured_with: Azure}
  - &all_reduce {metrics: '[nr]ccl-bw/allreduce_(8589934592|17179869184)_busbw', gpus: 8}
  - &memory {metrics: mem-bw/d2d_bw, measured_with: DCGM}
  - &bf16 {metrics: 'gemm-flops/bf16_(tc|xdlops)_flops', measured_with: mamf}
types:
  v100:
    gpu: V100
    floors:
      - {metrics: 'mem-bw/(h2d|d2h)_bw', least: 9, measured_with: Azure}
      - {<<: *memory, least: 607}
  a100-sxm-40gb:
    gpu: A100-SXM4-40GB
    memory: 1555
    floors:
      - *host_copy_gen4
      - {<<: *memory, least: 1040, measured_with: SuperBench}
      - &a100_gemm {<<: *bf16, least: 235000, measured_with: SuperBench}
      - &a100_fp32 {metrics: gemm-flops/fp32_flops, least: 16500, measured_with: SuperBench}
      - &a100_all_reduce {<<: *all_reduce, least: 228, measured_with: Azure}
  a100-sxm-80gb:
    gpu: A100-SXM4-80GB
    memory: 2039
    floors: [*host_copy_gen4, {<<: *memory, least: 1173}, *a100_gemm, *a100_fp32, *a100_all_reduce]
  a100-pcie-80gb:
    gpu: A100 80GB PCIe
    memory: 1935
    floors: [*host_copy_gen4, {<<: *memory, least: 1121}, {<<: *bf16, least: 177000}]
  h100-sxm:
    gpu: H100 80GB HBM3
    memory: 3350
    floors:
      - *host_copy_gen5
      - {<<: *memory, least: 1905}
      - &h100_gemm {<<: *bf16, least: 556000}
      - {<<: *all_reduce, least: 460, measured_with: Azure}
  h100-nvl:
    gpu: H100 NVL
    memory: 3900
    floors: [*host_copy_gen5, {<<: *memory, least: 2043}]
  h100-pcie:
    gpu: H100 PCIe
    memory: 2000
    floors: [*host_copy_gen5, {<<: *memory, least: 1230}]
  h200:
    gpu: '\bH200(?! NVL)'
    memory: 4800
    floors: [*host_copy_gen5, {<<: *memory, least: 2333}, *h100_gemm, {<<: *all_reduce, least: 431, measured_with: Azure}]
  b200:
    gpu: '\bB200'
    memory: 7700
    floors: [{<<: *memory, least: 4073}, {<<: *bf16, least: 1220000}]
  t4: {gpu: '\bT4\b', floors: [{<<: *memory, least: 183}]}
  a10: {gpu: '\bA10\b', floors: [{<<: *memory, least: 481}]}
  l4: {gpu: '\bL4\b', floors: [{<<: *memory, least: 199}]}
  l40s: {gpu: '\bL40S', floors: [{<<: *memory, least: 525}]}
  mi100:
    gpu: MI100
    floors:
      - {metrics: 'gpu-stream/(gpu\d+_)?triad_bw', least: 910, measured_with: AMD}
      - &amd_fp32 {metrics: gemm-flops/fp32_xdlops_flops, least: 28000, measured_with: AMD}
  mi210:
    gpu: MI210
    floors: [{metrics: 'gpu-stream/(gpu\d+_)?triad_bw', least: 1115, measured_with: AMD}, *amd_fp32]
  mi300x:
    gpu: MI300X
    floors:
      - *host_copy_gen5
      - {metrics: 'gpu-stream/(gpu\d+_)?triad_bw', least: 3885, measured_with: AMD}
      - {<<: *bf16, least: 467000}
      - {<<: *all_reduce, least: 304, measured_with: AMD}
