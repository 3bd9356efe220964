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
#SBATCH --signal=TERM@300
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

nodes=$(scontrol show hostnames "$SLURM_JOB_NODELIST")
export MASTER_ADDR=${nodes%%$'\n'*}
export MASTER_PORT=${MASTER_PORT:-$((20000 + SLURM_JOB_ID % 10000))}

# A task for each GPU. Five minutes before the time limit they get SIGTERM, save one step and exit.
srun --kill-on-bad-exit=1 ddpipe train "$@"
