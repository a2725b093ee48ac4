# These commands show a fault without sb. The files in evidence/ quote them.
#
# `faults` is a regular expression for a finding's check, or for its metric without the entry's tag. The first
# entry that matches, and has a command for the part, is used. Commands are listed by what the part is:
#
#   nvidia, amd                          a GPU
#   rdma, infiniband, mlx5, ethernet     an adapter
#   nvme, pci, any
#
# A finding about no one device gets those of the node's GPUs and fabric. A command is left out unless all its
# values are known: {pci}, {index}, {adapter}, {interface}, {disk}; for a job on one node {gpus}, and for one on
# several {hosts} and {ranks}; and the named groups of `faults`. Each command is followed by what to look for.
# perftest's commands are not here, since they are taken from the job's log.

commands:
  - faults: '.*_ecc|ecc|remap_.*|row-remap|retired_pages'
    nvidia:
      nvidia-smi -q -i {pci} -d ECC,ROW_REMAPPER,PAGE_RETIREMENT: the errors, and rows that are pending or failed
      dcgmi diag -r memtest -i {index}: tests the memory
    amd:
      amd-smi metric -g {pci} --ecc --ecc-blocks: the errors
      amd-smi bad-pages -g {pci}: retired and pending pages

  - faults: 'gpu-count|gpu-lost|gpu-init|gpu-power'
    nvidia:
      nvidia-smi -L: the GPUs that the driver has
      'lspci -d 10de:': those on the bus
      nvidia-bug-report.sh: collects the logs that NVIDIA asks for
    amd:
      amd-smi list: the GPUs that the driver has
      'lspci -d 1002:': those on the bus
      dmesg -T: the lines of amdgpu

  - faults: 's?xid|amdgpu|gpu-reset|gpu-recovery|node-reboot|other-recovery'
    nvidia:
      dmesg -T: the Xid lines, until the next reboot
      nvidia-bug-report.sh: collects the logs that NVIDIA asks for
    amd:
      dmesg -T: the lines of amdgpu, until the next reboot
      amd-smi metric -g {pci} --ecc --ecc-blocks: the errors

  - faults: 'pcie.*|aer.*|dpc|pci-bar'
    pci:
      lspci -vv -s {pci}: LnkSta against LnkCap, and the error status
    nvidia:
      dcgmi diag -r pcie -i {index}: loads the link, which is slower while idle
    amd:
      amd-smi metric -g {pci} --pcie: the link's width, speed and replays

  - faults: 'gpu-links|nvlink.*|xgmi-down|fabric-manager|link_(errors|replays|recoveries|packet_errors|uncorrected)'
    nvidia:
      nvidia-smi nvlink -s: links that are inactive
      nvidia-smi nvlink -e -i {index}: their errors
      nvidia-smi -q: each GPU's Fabric section
    amd:
      amd-smi xgmi --link-status: links that are down

  - faults: 'mem-bw/d2d_bw.*|gpu-stream/.*'
    nvidia:
      dcgmi diag -r memory_bandwidth -p memory_bandwidth.is_allowed=true -v: each GPU's bandwidth
    amd:
      amd-smi metric --clock --temperature: each GPU's memory clock and temperature

  - faults: '(mem-bw|gpu-copy-bw|nvbandwidth)/.*'
    nvidia:
      dcgmi diag -r pcie -v: the bandwidth of each GPU's copies
      nvbandwidth: the same, with each pair of GPUs
    amd:
      rocm-bandwidth-test -a: the bandwidth between each two devices

  - faults: 'throttling|decay|power-limit|corruption|burn|(gemm-flops|gpu-burn|digest|matmul|(cu|hip)blaslt-gemm)/.*|.*_compute_time.*'
    nvidia:
      dcgmi diag -r diagnostic -p diagnostic.is_allowed=true -v: loads all GPUs, checks their results, and gives each one's GFLOPS
      nvidia-smi -q -i {pci} -d PERFORMANCE,TEMPERATURE,CLOCK,POWER: during that load
    amd:
      rvs -c /opt/rocm/share/rocm-validation-suite/conf/gst_single.conf: loads all GPUs, and gives each one's GFLOPS
      amd-smi metric -g {pci} --temperature --clock --power: during that load

  - faults: '[nr]ccl-bw/alltoall_(?P<size>\d+)_.*'
    any:
      alltoall_perf -b {size} -e {size} -g {gpus}: &busbw busbw, by nccl-tests or rccl-tests
      mpirun -np {ranks} -H {hosts} alltoall_perf -b {size} -e {size} -g 1: *busbw

  - faults: '[nr]ccl-bw/allreduce_(?P<size>\d+)_.*'
    any:
      all_reduce_perf -b {size} -e {size} -g {gpus}: *busbw
      mpirun -np {ranks} -H {hosts} all_reduce_perf -b {size} -e {size} -g 1: *busbw
    infiniband: &switches
      iblinkinfo: links that are down, narrow or slow
      ibqueryerrors: ports with errors

  - faults: '[nr]ccl-bw/return_code'
    any:
      all_reduce_perf -b 2G -e 8G -f 4 -g {gpus}: &ends whether it ends, and without wrong values
      mpirun -np {ranks} -H {hosts} all_reduce_perf -b 2G -e 8G -f 4 -g 1: *ends

  - faults: 'dcgm-diag/.*'
    nvidia:
      dcgmi diag -r 3: the tests that fail

  - faults: 'nic-count'
    rdma:
      ibv_devinfo: each adapter, and the state of its ports
    any:
      lspci -nn: the adapters on the bus

  - faults: 'host-memory|machine-check|memory-size'
    any:
      dmidecode -t memory: the modules, with their slots and serials
      dmesg -T: the lines of EDAC and mce, until the next reboot

  # Any other fault of a device.
  - faults: '.*'
    devices_only: true
    nvidia:
      nvidia-smi -q -i {pci}: the GPU's state
      dcgmi diag -r 3 -i {index}: the tests that fail
    amd:
      amd-smi metric -g {pci}: the GPU's state
    rdma:
      ibstat {adapter}: the port's state and rate
    mlx5:
      mlxlink -d {adapter} -m -c -e: the cable's serial, its signal and its bit error rate
    ethernet:
      ethtool -S {interface}: the errors
    nvme:
      nvme smart-log /dev/{disk}: media errors and critical warnings

  - faults: '(ib-traffic|ib-loopback|tcp-bw)/.*|fabric|groups'
    rdma:
      ibstat: each port's state and rate
    infiniband: *switches
