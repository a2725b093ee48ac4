#!/bin/sh
# Accepts the nodes that Slurm gives it. Arguments go to 'sb accept':
#   sbatch --nodes=16 accept.sbatch --topology /etc/slurm/topology.conf
# Submit it from a folder that the first node can write to, with sb on the PATH.

#SBATCH --job-name=sb-accept
#SBATCH --output=sb-accept-%j.log
#SBATCH --time=45
# Whole nodes: every CPU and GPU, and all the memory.
#SBATCH --exclusive
#SBATCH --mem=0
# A node that dies is a finding, and no reason to end the job or to begin again.
#SBATCH --no-kill
#SBATCH --no-requeue
# Should time run out all the same, sb gets two minutes to stop and write its verdict.
#SBATCH --signal=B:TERM@120

# exec, so that the signal reaches sb.
exec sb accept --slurm --budget 30m --output-dir "sb-accept-$SLURM_JOB_ID" "$@"
