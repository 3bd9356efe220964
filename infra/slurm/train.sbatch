#!/bin/bash
# Trains one recipe on several nodes, with no server. Submitting it again resumes.
#   sbatch infra/slurm/train.sbatch recipe.yaml --workspace /shared/ddpipe
# The nodes need a shared workspace, or --store s3://... Prepare a large corpus beforehand, with
# `ddpipe prepare` on a machine without GPUs.
#SBATCH --job-name=ddpipe
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=8
#SBATCH --time=24:00:00
#SBATCH --signal=TERM@600
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

nodes=$(scontrol show hostnames "$SLURM_JOB_NODELIST")
export MASTER_ADDR=${nodes%%$'\n'*}
export MASTER_PORT=${MASTER_PORT:-$((20000 + SLURM_JOB_ID % 10000))}
# In Slurm 22.05 to 23.02, srun does not inherit this from sbatch.
export SRUN_CPUS_PER_TASK=${SLURM_CPUS_PER_TASK:-1}
# Gloo would use the address that the host name resolves to, which may be loopback. Default: the default route's.
export GLOO_SOCKET_IFNAME=${GLOO_SOCKET_IFNAME:-$(awk '$2 == "00000000" {print $1; exit}' /proc/net/route)}
: "${GLOO_SOCKET_IFNAME:?set it to the interface that connects the nodes, such as ib0}"

# One task per GPU. Ten minutes before the time limit they get SIGTERM, save a checkpoint and exit.
srun --kill-on-bad-exit=1 ddpipe train "$@"
