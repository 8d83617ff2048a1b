#!/usr/bin/env bash
# Starts a one-node Slurm on loopback, runs a small matrix through it, and compares the results with a local run's.
#
#   sudo tests/slurm.sh [path to chainprobe]
#
# It needs root, and Debian's slurm-wlm, munge, iproute2 and jq. It runs in network and process namespaces of its own,
# so it meets no real cluster and leaves no daemon behind.
set -euo pipefail
if [ -z "${IN_NAMESPACE:-}" ]; then
  IN_NAMESPACE=1 exec unshare --net --uts --pid --fork --mount-proc --kill-child bash "$0" "$@"
fi
root=$(cd "$(dirname "$0")/.." && pwd)
chainprobe=$(realpath "${1:-$root/target/release/chainprobe}")
desk=$(mktemp -d)
trap 'status=$?; [ $status = 0 ] || tail -n 20 "$desk"/*.log "$desk"/cluster/slurm/*.log; rm -rf "$desk"; exit $status' EXIT
chmod 755 "$desk"
cd "$desk"
mkdir state spool

# Slurm resolves no address, 127.0.0.1 included, until the machine has another one.
hostname localhost
ip link set lo up
ip address add 127.0.0.2/8 dev lo

export SLURM_CONF=$desk/slurm.conf
cat >"$SLURM_CONF" <<END
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=root
AuthType=auth/munge
AuthInfo=socket=$desk/munge.socket
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
JobAcctGatherType=jobacct_gather/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
StateSaveLocation=$desk/state
SlurmdSpoolDir=$desk/spool
SlurmctldPidFile=$desk/slurmctld.pid
SlurmdPidFile=$desk/slurmd.pid
NodeName=localhost NodeAddr=127.0.0.1 CPUs=2
PartitionName=small Nodes=localhost State=UP
END
(umask 077 && head -c 128 /dev/urandom >munge.key)
munged --force --key-file="$desk/munge.key" --socket="$desk/munge.socket" --pid-file="$desk/munge.pid" \
  --log-file="$desk/munge.log" --seed-file="$desk/munge.seed"
slurmctld -D >slurmctld.log 2>&1 &
slurmd -D -N localhost >slurmd.log 2>&1 &

wait_until() {
  for _ in $(seq 180); do
    if "$@"; then return; fi
    sleep 1
  done
  echo "gave up waiting until $*" >&2
  return 1
}
node_is_idle() { [ "$(sinfo --noheader --format=%t 2>/dev/null)" = idle ]; }
queue_is_empty() { [ -z "$(squeue --noheader)" ]; }
wait_until node_is_idle

cat >matrix.toml <<END
[defaults]
n = 12

[matrix]
model = ["$root/tests/fixtures/llama", "$root/tests/fixtures/qwen3"]

[[step]]
command = "cutoff"

[[step]]
command = "train"
layer = { from = "cutoff" }
matrix = { seed = [0, 1] }
steps = 20
max_depth = 2
text_tokens = 8

[[step]]
command = "relay"
adapter = { from = "train" }
depth = 3
END
CHAINPROBE_CACHE=local-cache "$chainprobe" study matrix.toml --out local --quiet >/dev/null
CHAINPROBE_CACHE=cluster-cache "$chainprobe" study matrix.toml --out cluster --slurm --partition small --time 5 --threads 1
wait_until queue_is_empty

figures() { jq --sort-keys 'del(.run, .settings, .adapter)' "$1/result.json"; }
tasks=$(jq -r '.tasks[] | select(.error == null) | .name' cluster/result.json)
[ "$(wc -w <<<"$tasks")" = 10 ]
[ -s cluster/report.html ]
for task in . $tasks; do
  cmp <(figures "local/$task") <(figures "cluster/$task")
done
for adapter in local/*/adapter.safetensors; do
  cmp "$adapter" "cluster/${adapter#local/}"
done
echo "Slurm's $(wc -w <<<"$tasks") results equal the local run's."
