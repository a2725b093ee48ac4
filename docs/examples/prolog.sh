#!/bin/sh
# Checks the node before each job, and drains it with the reason if it is rejected or cannot be checked.
# In slurm.conf: Prolog=/etc/slurm/prolog.sh
set -u
# A prolog starts with no PATH. This one must hold sb, python3, scontrol and the GPU vendor's tools.
export PATH="${SB_BIN:-/opt/sb/bin}:/usr/local/bin:/usr/bin:/bin:/usr/sbin:/sbin"
results=${SB_LOGS:-/var/log/sb-check}/job-$SLURM_JOB_ID-$SLURMD_NODENAME

mkdir -p "$results"
if sb node check --output-dir "$results" "$@" >"$results/check.log" 2>&1; then
    rm -r "$results"
    exit 0
fi

reason=$(python3 - "$results/verdict.json" <<'END'
import json, sys

(node,) = json.load(open(sys.argv[1]))["nodes"].values()
worst = next(one for one in node["findings"] if one["severity"] == node["state"])
print(" ".join(f"sb {node['state']}: {worst['part']}: {worst['reason']}".split())[:200])
END
) || reason="sb node check did not finish; see $results/check.log"
scontrol update NodeName="$SLURMD_NODENAME" State=DRAIN Reason="$reason"
exit 1 # keeps the job off this node
