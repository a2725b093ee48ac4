# Nodes without GPUs: their cores and memory, and the network between them.
superbench:
  var:
    whole_node: &whole_node
      enable: true
      modes: [{name: local}]
    sweep: &sweep {device: cpu, minbytes: 1K, maxbytes: 64M, stepfactor: 16, duration: 1}
  benchmarks:
    cpu-stream: *whole_node
    cpu-memory-bw-latency:
      <<: *whole_node
      parameters: {tests: [bandwidth_matrix, latency_matrix]}
    matmul:
      <<: *whole_node
      parameters: {device: cpu}
    model-benchmarks:  # needs transformers
      <<: *whole_node
      enable: false
      frameworks: [pytorch]
      models: [resnet50, bert-base]
      parameters: {device: cpu, batch_size: 8}
    cpu-hpl:  # needs xhpl or hpcc
      <<: *whole_node
      enable: false
    tcp-bw:
      enable: true
      modes: [{name: local, proc_num: auto, pattern: {type: all-nodes}}]
    torch-collectives:
      enable: true
      modes: [{name: torch.distributed, proc_num: auto}]
      parameters: *sweep
    mpi-collectives:
      enable: true
      modes: [{name: mpi, proc_num: auto}]
      parameters: *sweep
