#!/usr/bin/env bash
# Runs torch_train.py under Slurm, and puts it back in the queue whenever it has saved and stopped early.
#   sbatch examples/torch_train.sbatch s3://bucket/run [--steps N]     from the project's top folder
#
# Slurm starts the ranks itself and signals each two minutes before the time limit. Under torchrun they would
# have only the 30 seconds that it waits after passing a signal on.
#SBATCH --job-name=s3ckpt-example
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --time=04:00:00
#SBATCH --signal=USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append
set -uo pipefail

MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
export MASTER_ADDR MASTER_PORT=${MASTER_PORT:-29500} WORLD_SIZE=$SLURM_NTASKS

# Each task expands these variables for itself.
# shellcheck disable=SC2016
srun bash -c 'RANK=$SLURM_PROCID LOCAL_RANK=$SLURM_LOCALID exec python3 examples/torch_train.py "$@"' task "$@"
status=$?

if ((status == 75)); then
    exec scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
