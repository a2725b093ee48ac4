# HPE Apollo 6500: eight MI100 GPUs and four InfiniBand adapters.
superbench:
  extends: common/amd.yaml
  var:
    adapters: 4
  benchmarks:
    gemm-flops:
      # 7680 rows fill its 120 compute units evenly, and the padding keeps columns off one memory channel.
      parameters: {m: 7680, n: 8192, k: 8192, lda: 8384, ldb: 8384, ldd: 8384}
