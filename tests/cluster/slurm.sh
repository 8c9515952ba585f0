#!/usr/bin/env bash
# Runs a sharded study through a real single-node SLURM, and compares it with a local run.
# Needs root, Debian's slurm-wlm, munge and iproute2, and cavcore's environment on PATH.
# The daemons see only loopback and their own /etc/slurm, and end with this script.
set -euo pipefail
if [[ ${1:-} != inside ]]; then
    exec unshare --net --mount --pid --fork --mount-proc bash "$0" inside
fi
tests=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
chmod 755 "$work"
cd "$work"
ip link set lo up
ip address add 127.0.0.2/8 dev lo
mount -t tmpfs none /etc/slurm
mkdir state spool study

mungekey --create --keyfile munge.key
munged --force --key-file "$work/munge.key" --socket "$work/munge.socket" \
    --pid-file "$work/munge.pid" --log-file "$work/munge.log" --seed-file "$work/munge.seed"
echo CgroupPlugin=cgroup/v1 >/etc/slurm/cgroup.conf
cat >/etc/slurm/slurm.conf <<CONF
ClusterName=test
SlurmctldHost=$(hostname -s)(127.0.0.1)
SlurmUser=root
AuthInfo=socket=$work/munge.socket
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
StateSaveLocation=$work/state
SlurmdSpoolDir=$work/spool
SlurmctldPidFile=$work/slurmctld.pid
SlurmdPidFile=$work/slurmd.pid
SlurmctldLogFile=$work/slurmctld.log
SlurmdLogFile=$work/slurmd.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_Core_Memory
SlurmdParameters=config_overrides
ReturnToService=2
NodeName=$(hostname -s) NodeAddr=127.0.0.1 CPUs=16 RealMemory=32000
PartitionName=main Nodes=ALL Default=YES State=UP
CONF
slurmctld
slurmd

PYTHONPATH=$tests python - <<'PYTHON'
from pathlib import Path

from studies import ROOT, run_workflow, write_stored_study, read_table_texts

directory = Path("study").resolve()
config = write_stored_study(directory)
run_workflow(directory, config, fork=False)
sharded = config | {"name": "sharded", "run": {"shard_examples": 100, "shard_fits": 4000}}
profile = ["--profile", str(ROOT / "config/profiles/slurm")]
output = run_workflow(directory, sharded, *profile, "--slurm-init-seconds-before-status-checks", "3", fork=False)
assert read_table_texts(directory, "sharded") == read_table_texts(directory)
assert (directory / "results/sharded/report.html").exists()
print(output.count("has been submitted"), "SLURM jobs gave the tables of the local run")
PYTHON
