# `sb accept` measures this when it is given no config. Each entry applies to the nodes that have what it `needs`.
#
# `finds` is the percentage of new nodes that a check finds faulty, and with `seconds` sets the order and what a
# budget leaves out. Those for RDMA loopback, host copies, GEMM, all-reduce and training follow Azure's build-out of
# 3,000 A100 nodes, as reported from the SuperBench paper (ATC '24). The rest, and all times, are estimates.
superbench:
  monitor: {enable: true, sample_interval: 1}
  var:
    each_gpu: &each_gpu
      enable: true
      modes: [{name: local, proc_num: auto}]
    whole_node: &whole_node
      enable: true
      modes: [{name: local}]
    large_messages: &large_messages {minbytes: 2G, maxbytes: 8G, stepfactor: 4, require_rdma: true}
    within_a_node: &within_a_node
      enable: true
      timeout: 180
      modes: [{name: mpi, proc_num: gpus, node_num: 1}]
      parameters: *large_messages
    between_two: &between_two
      <<: *within_a_node
      # Nodes of one NVLink domain would otherwise leave the network out.
      modes: [{name: mpi, proc_num: gpus, pattern: {type: pair-wise}, env: {NCCL_MNNVL_ENABLE: 0}}]
    across_all: &across_all
      enable: true
      timeout: 420
      modes: [{name: mpi, proc_num: gpus, node_num: all}]
      parameters: *large_messages
    all_to_all: &all_to_all
      <<: *across_all
      parameters: {operation: alltoall, minbytes: 2G, maxbytes: 2G, require_rdma: true}
  benchmarks:
    # Each device
    ib-loopback: &loopback
      enable: true
      timeout: 420  # for 32 adapters in turn
      modes: [{name: local, proc_num: adapters, parallel: false}]
      parameters: {msg_size: 8M, iters: 2000, gpu_dev: auto}
      accept: {stage: device, needs: [rdma, gpu], seconds: 40, finds: 6}
    ib-loopback:host:
      <<: *loopback
      parameters: {msg_size: 8M, iters: 2000}
      accept: {stage: device, needs: [rdma, no-gpu], seconds: 25, finds: 6}
    mem-bw:
      enable: true
      timeout: 180
      # In turn, since neighbours may share a PCIe switch's link.
      modes: [{name: local, proc_num: auto, parallel: false}]
      accept: {stage: device, needs: [gpu], seconds: 60, finds: 2}
    gemm-flops:
      <<: *each_gpu
      timeout: 420
      parameters: {duration: 3}
      accept: {stage: device, needs: [gpu], seconds: 80, finds: 0.23}
    digest:
      <<: *each_gpu
      timeout: 300
      accept: {stage: device, needs: [gpu], seconds: 50, finds: 0.1}
    gpu-burn:short:  # for its test of all the memory
      <<: *each_gpu
      timeout: 420
      parameters: {time: 20, tensor_core: true, memory_passes: 8}
      accept: {stage: device, needs: [gpu], seconds: 50, finds: 0.3, required: false}
    cpu-burn:short:
      <<: *whole_node
      timeout: 90
      parameters: {time: 2}
      accept: {stage: device, seconds: 4, finds: 0.5}
    dcgm-diag:  # Not required, so that a host whose engine is stopped or busy is judged no worse than one without DCGM.
      <<: *whole_node
      timeout: 900
      parameters: {level: 2, may_skip: [memory, pcie]}
      accept: {stage: device, needs: [nvidia, dcgm], seconds: 150, finds: 0.3, required: false}

    # Inside each node
    nccl-bw:
      <<: *within_a_node
      accept: {stage: node, needs: [nvidia, gpus], seconds: 30, finds: 0.3}
    rccl-bw:
      <<: *within_a_node
      accept: {stage: node, needs: [amd, gpus], seconds: 30, finds: 0.3}
    cpu-memory-bw-latency:
      <<: *whole_node
      timeout: 300
      parameters: {tests: [bandwidth_matrix, latency_matrix]}
      accept: {stage: node, seconds: 40, finds: 1.3, required: false}
    gpu-copy-bw:
      <<: *whole_node
      parameters: {mem_type: [dtod], copy_type: [dma]}
      accept: {stage: node, needs: [gpus], seconds: 60, finds: 0.3, required: false}

    # The fabric. The campaign chooses the pairs.
    ib-traffic:
      enable: true
      timeout: 120
      modes: [{name: local, proc_num: adapters, pattern: {type: pair-wise}}]
      parameters: &rails {set_ib_devices: true, iters: 2000, timeout: 40, gpu_dev: auto}
      accept: {stage: fabric, needs: [rdma, gpu], seconds: 15, finds: 2}
    ib-traffic:host:
      enable: true
      timeout: 120
      modes: [{name: local, proc_num: adapters, pattern: {type: pair-wise}}]
      parameters: {<<: *rails, gpu_dev: '', direction: [cpu-to-cpu]}
      accept: {stage: fabric, needs: [rdma, no-gpu], seconds: 15, finds: 2}
    nccl-bw:pairs:
      <<: *between_two
      accept: {stage: fabric, needs: [rdma, nvidia], seconds: 40, finds: 1.1}
    nccl-bw:nvlink:
      <<: *between_two
      modes: [{name: mpi, proc_num: gpus, pattern: {type: pair-wise}, env: {NCCL_MNNVL_ENABLE: 1}}]
      accept: {stage: fabric, needs: [nvlink-domain], seconds: 30, finds: 1}
    rccl-bw:pairs:
      <<: *between_two
      accept: {stage: fabric, needs: [rdma, amd], seconds: 40, finds: 1.1}
    tcp-bw:
      enable: true
      timeout: 60
      modes: [{name: local, pattern: {type: pair-wise}}]
      parameters: {duration: 1}
      accept: {stage: fabric, needs: [no-rdma], seconds: 7, finds: 1}
    tcp-bw:rails:
      enable: true
      timeout: 90
      modes: [{name: local, proc_num: adapters, pattern: {type: pair-wise}}]
      parameters: {duration: 1, interface: rail, streams: 4}
      accept: {stage: fabric, needs: [plain-nics], seconds: 9, finds: 1}

    # With --storage, which turns it on and replaces `folder`
    disk-benchmark:shared:
      enable: false
      timeout: 1800
      modes: [{name: local, pattern: {type: all-nodes}}]
      parameters: {folder: /mnt/shared}
      accept: {stage: fabric, seconds: 240, finds: 0.5}

    # With --burn-in, which sets `time`. A node takes the first that applies to it.
    gpu-burn:
      <<: *each_gpu
      parameters: {time: 600, tensor_core: true, load_fabric: true}
      accept: {stage: burn-in, needs: [gpu]}
    cpu-burn:
      <<: *whole_node
      parameters: {time: 600}
      accept: {stage: burn-in}

    # One job across all the nodes that are left
    pytorch-gpt2-medium:
      enable: true
      timeout: 420
      modes: [{name: torch.distributed, proc_num: auto}]
      parameters: {head: vocabulary, precision: [float16], batch_size: 4, num_warmup: 10, num_steps: 200, duration: 40}
      accept: {stage: training, needs: [gpu], seconds: 100, finds: 0.5}
    pytorch-lstm:
      enable: true
      timeout: 180
      modes: [{name: torch.distributed, proc_num: 1}]
      parameters: {device: cpu, num_layers: 2, hidden_size: 256, seq_len: 64, num_steps: 20, duration: 10}
      accept: {stage: training, needs: [no-gpu], seconds: 45, finds: 0.1, required: false}

    # Collectives across all the nodes that are left, in doubling groups and within each leaf. By `finds`, all-to-all
    # goes before training, and all-reduce last, when no other check can reject a node any more.
    nccl-bw:alltoall:
      <<: *all_to_all
      accept: {stage: training, needs: [rdma, nvidia], seconds: 40, finds: 0.3, required: false}
    rccl-bw:alltoall:
      <<: *all_to_all
      accept: {stage: training, needs: [rdma, amd], seconds: 40, finds: 0.3, required: false}
    nccl-bw:fleet:
      <<: *across_all
      accept: {stage: training, needs: [rdma, nvidia], seconds: 40, finds: 0.05}
    rccl-bw:fleet:
      <<: *across_all
      accept: {stage: training, needs: [rdma, amd], seconds: 40, finds: 0.05}
