#!/bin/bash
# Trains with one worker on each node. Not run on a cluster. Arguments go to tf_ssl.train:
#   sbatch --nodes=2 --gpus-per-node=4 scripts/slurm.sh --data=photos --run_dir=runs/photos
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=16
#SBATCH --requeue
#SBATCH --signal=TERM@60
set -eu

WORKERS="$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed "s/.*/\"&:${PORT:-2222}\"/" | paste -sd,)"
export WORKERS
srun --wait=60 --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" bash -c '
  task="{\"type\": \"worker\", \"index\": $SLURM_NODEID}"
  TF_CONFIG="{\"cluster\": {\"worker\": [$WORKERS]}, \"task\": $task}" exec python -m tf_ssl.train "$@"
' worker "$@"
