# `--machine-type` takes a type's expected parts from this list, and `--limits` its floors. `sb node types` lists them.
#
# Health: every type whose `match` fits a node applies, later ones over earlier ones, and `--machine-type NAME`
# applies one whatever its `match` says. Texts in `match` are regular expressions. sb/health/rules.py defines what a
# type may expect, and `platforms` in a site's `--rules` is merged over that.
#
# Limits:
#   gpu         The first type whose `gpu` fits a node's GPUs gives their `floors`.
#   data_sheet  The row of sb/node/peaks.csv by whose bandwidth its memory is rated.
#   floors_of   For `--limits NAME`, the types of GPU that this machine comes with. The last stands for an unknown one.
#   host_link   GB/s between the CPU and each GPU, where a virtual machine does not show the narrowest link.
#
# No floor was measured with sb, so none rejects unless the shortfall is gross. Their sources:
#   SuperBench  Microsoft's published results, v0.4.0 (means over 1,939 and 729 A100 nodes) and v0.2.1, less 10%
#   Azure       the floors of Azure/azurehpc-health-checks
#   DCGM        the floors of NVIDIA/DCGM's diagnostic
#   AMD         ROCm/system-acceptance-docs
#   mamf        stas00/ml-engineering's best GEMM shapes, less 30%, since one fixed shape under sustained load is slower
var:
  - &host_copy_gen4
    metrics: 'mem-bw/(h2d|d2h)_bw|nvbandwidth/(host_to_device|device_to_host)_memcpy_ce_min_bw'
    least: 21
    measured_with: Azure
  - &host_copy_gen5 {<<: *host_copy_gen4, least: 48}
  - &gpu_pair {metrics: nvbandwidth/device_to_device_memcpy_read_ce_min_bw, gpus: 8, measured_with: Azure}
  - &all_reduce {metrics: '[nr]ccl-bw/allreduce_(8589934592|17179869184)_busbw', gpus: 8, measured_with: Azure}
  - &memory {metrics: mem-bw/d2d_bw, measured_with: DCGM}
  - &bf16 {metrics: 'gemm-flops/bf16_(tc|xdlops)_flops', measured_with: mamf}
  - &triad {metrics: 'gpu-stream/(gpu\d+_)?triad_bw', measured_with: AMD}
  - &a100 [a100-sxm-80gb, a100-sxm-40gb]
  - &hopper [h200, h100-sxm]
types:
  # These types hold what whole families of machines have in common.
  nvidia:
    match: {gpu: NVIDIA|Tesla}
    peer_memory: true
    imex: true
  nvidia-bare-metal:
    match: {gpu: NVIDIA|Tesla, virtual: false}
    acs_off: true
    iommu: ["off", passthrough]
  nvswitch:
    match: {gpu: NVIDIA|Tesla, nvswitch: true}
    fabric_manager: true
  # A virtual machine may be given a GPU or two of a board, with NVLink off, so these start at four.
  a100-sxm: {match: {gpu: A100-SXM, min_gpus: 4}, gpu_model: A100, gpu_links: 12, floors_of: *a100}
  h100-sxm:
    match: {gpu: 'H100 80GB HBM3|\bH200(?! NVL)', min_gpus: 4}
    gpu_links: 18
    gpu: H100 80GB HBM3
    gpu_model: 'H[12]00'
    data_sheet: H100 80GB HBM3
    floors:
      - *host_copy_gen5
      - {<<: *memory, least: 1905}
      - &h100_gemm {<<: *bf16, least: 556000}
      - {<<: *all_reduce, least: 460}
      - &h100_pair {<<: *gpu_pair, least: 335}
  b200:
    match: {gpu: 'B[23]00', min_gpus: 4}
    gpu_links: 18
    gpu: '\bB200'
    gpu_model: 'B[23]00'
    data_sheet: B200
    floors: [{<<: *memory, least: 4073}, {<<: *bf16, least: 1220000}]
  hgx: {match: {gpu: 'A100-SXM|\bH[12]00\b', nvswitch: true, virtual: false}, gpus: 8}
  hgx-b200: {match: {gpu: '\bB[23]00', virtual: false}, gpu_model: 'B[23]00', gpus: 8, floors_of: [b300, b200]}
  grace:  # NVLink joins its GPUs to the CPU. Their PCIe link is one lane by design, and it needs its IOMMU.
    match: {gpu: 'G[HB][23]00'}
    gpu_pcie: false
    acs_off: false
    iommu: ["off", passthrough, translating]
  amd-instinct: {match: {gpu: '\bMI\d{3}'}, ecc: true, numa_balancing_off: true}
  amd-mi100-mi210:
    match: {gpu: MI100|MI210, virtual: false}
    iommu: ["off", passthrough]
    floors_of: [mi210, mi100]
  amd-mi300x:
    match: {gpu: MI3(00|25|50|55)X, virtual: false}
    gpu_model: MI3(00|25|50|55)X
    gpus: 8
    gpu_links: 7
    acs_off: true
    iommu: [passthrough]
    boot_arguments: [pci=realloc=off]
    floors_of: [mi355x, mi350x, mi325x, mi300x]

  # Products.
  dgx-a100: &eight-a100
    match: {product: 'DGX ?A100'}
    gpu_model: A100
    gpus: 8
    gpu_links: 12
    pcie_speed: 16
    rdma_ports: 8
    rdma_rate: 200
    floors_of: *a100
  dgx-h100: &eight-h100
    match: {product: 'DGX ?H[12]00'}
    gpu_model: 'H[12]00'
    gpus: 8
    gpu_links: 18
    pcie_speed: 32
    rdma_ports: 8
    rdma_rate: 400
    floors_of: *hopper
  dgx-b200: {<<: *eight-h100, match: {product: 'DGX ?B200'}, gpu_model: B200, floors_of: [b200]}
  gb200-nvl72:  # One tray. Some machines have just two of these GPUs.
    match: {gpu: GB200, min_gpus: 3}
    gpu_model: GB200
    gpus: 4
    gpu_links: 18
    floors_of: [gb200]
  azure-ndv4: {<<: *eight-a100, match: {gpu: A100-SXM, min_gpus: 5, product: Microsoft.*Virtual Machine}}
  azure-ndv5: {<<: *eight-h100, match: {gpu: '\bH[12]00\b', min_gpus: 5, product: Microsoft.*Virtual Machine}}
  # An instance may be launched with fewer than its 4 or 32 EFA adapters, so only its peers tell how many it needs.
  aws-p4d:  # Its GPUs are on PCIe 3, as in aws/aws-ofi-nccl's topology.
    match: {product: '\bp4de?\.24xlarge'}
    gpu_model: A100
    gpus: 8
    gpu_links: 12
    pcie_speed: 8
    rdma_rate: 100
    host_link: 16
    floors_of: *a100
  aws-p5:  # Each GPU's switch reaches the CPU by PCIe 4 x8, as measured in Hugging Face's Smol Training Playbook.
    match: {product: '\bp5e?\.48xlarge'}
    gpu_model: 'H[12]00'
    gpus: 8
    gpu_links: 18
    rdma_rate: 100
    host_link: 16
    floors_of: *hopper

  # Models of GPU. Under `--machine-type`, each GPU must be of the model.
  v100:
    gpu: V100
    floors:
      - {<<: *host_copy_gen4, least: 9}
      - {<<: *memory, least: 607}
  a100-sxm-40gb:
    gpu: A100-SXM4-40GB
    data_sheet: A100-SXM4-40GB
    floors:
      - *host_copy_gen4
      - {<<: *memory, least: 1040, measured_with: SuperBench}
      - &a100_gemm {<<: *bf16, least: 235000, measured_with: SuperBench}
      - &a100_fp32 {metrics: gemm-flops/fp32_flops, least: 16500, measured_with: SuperBench}
      - &a100_all_reduce {<<: *all_reduce, least: 228}
      - &a100_pair {<<: *gpu_pair, least: 235}
  a100-sxm-80gb:
    gpu: A100-SXM4-80GB
    data_sheet: A100-SXM4-80GB
    floors: [*host_copy_gen4, {<<: *memory, least: 1173}, *a100_gemm, *a100_fp32, *a100_all_reduce, *a100_pair]
  a100-pcie-80gb:
    gpu: A100 80GB PCIe
    data_sheet: A100 80GB PCIe
    floors: [*host_copy_gen4, {<<: *memory, least: 1121}, {<<: *bf16, least: 177000}]
  h100-nvl: {gpu: H100 NVL, data_sheet: H100 NVL, floors: [*host_copy_gen5, {<<: *memory, least: 2043}]}
  h100-pcie: {gpu: H100 PCIe, data_sheet: H100 PCIe, floors: [*host_copy_gen5, {<<: *memory, least: 1230}]}
  h200:
    gpu: '\bH200(?! NVL)'
    data_sheet: H200
    floors: [*host_copy_gen5, {<<: *memory, least: 2333}, *h100_gemm, {<<: *all_reduce, least: 431}, *h100_pair]
  gh200-144gb: {gpu: GH200 144G, data_sheet: GH200 144G HBM3e, floors: [{<<: *bf16, least: 580000}]}
  gh200: {gpu: GH200, data_sheet: GH200 480GB, floors: [*h100_gemm]}  # It has the H100's peaks.
  gb200: {gpu: GB200, data_sheet: GB200, floors: [{<<: *bf16, least: 1275000}, {<<: *all_reduce, least: 432, gpus: 4}]}
  b300: {gpu: '\bB300', data_sheet: B300 SXM6 AC, floors: [{<<: *bf16, least: 1324000}]}
  t4: {gpu: '\bT4\b', floors: [{<<: *memory, least: 183}]}
  a10: {gpu: '\bA10\b', floors: [{<<: *memory, least: 481}]}
  l4: {gpu: '\bL4\b', floors: [{<<: *memory, least: 199}]}
  l40s: {gpu: '\bL40S', floors: [{<<: *memory, least: 525}]}
  mi100:
    gpu: MI100
    floors:
      - {<<: *triad, least: 910}
      - &amd_fp32 {metrics: gemm-flops/fp32_xdlops_flops, least: 28000, measured_with: AMD}
  mi210: {gpu: MI210, floors: [{<<: *triad, least: 1115}, *amd_fp32]}
  mi300x:
    gpu: MI300X
    floors:
      - *host_copy_gen5
      - {<<: *triad, least: 3885}
      - {<<: *bf16, least: 467000}
      - &amd_all_reduce {<<: *all_reduce, least: 304, measured_with: AMD}
  # A log may have the board's own name, which lacks the X.
  mi325x: {gpu: 'MI325X?\b', floors: [{<<: *bf16, least: 549000}, *amd_all_reduce]}
  mi350x: {gpu: 'MI350X?\b', floors: [{<<: *bf16, least: 987000}, *amd_all_reduce]}
  mi355x: {gpu: 'MI355X?\b', floors: [{<<: *bf16, least: 1095000}, *amd_all_reduce]}
