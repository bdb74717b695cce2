#!/bin/bash
# One sweep on several nodes, with one process for all the GPUs of each:
#
#     sbatch --nodes=4 scripts/sweep.slurm configs/gpu_lake.toml --out /scratch/lake
#
# Submit it from an environment that has jaxbellman with its cuda extra. Every node must see the
# config and the results folder. Submitting it again resumes, on any number of nodes.
#
#SBATCH --job-name=jaxbellman
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=16
#SBATCH --mem=64G
#SBATCH --time=01:00:00
#SBATCH --requeue
set -euo pipefail

# This script runs on the first node, which srun also gives process 0. Its own name may resolve
# to a loopback address there, which the other nodes could not reach.
if [[ -z ${COORDINATOR:-} ]]; then
    address=$(getent ahostsv4 "$SLURMD_NODENAME" | awk '$1 !~ /^127\./ && !n++ { print $1 }' || true)
    : "${address:?is unknown: set COORDINATOR to HOST:PORT of the first node}"
    export COORDINATOR=$address:$((20000 + SLURM_JOB_ID % 10000))
fi

# The inner shell expands the variables, as SLURM_PROCID differs between the processes.
srun --kill-on-bad-exit --cpus-per-task="$SLURM_CPUS_PER_TASK" bash -c '
    exec python -m jaxbellman sweep --device "${DEVICE:-gpu}" --coordinator "$COORDINATOR" \
        --processes "$SLURM_NTASKS" --process-id "$SLURM_PROCID" "$@"' sweep "$@"
