#!/bin/bash
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=2
#SBATCH --gpus-per-node=2
#SBATCH --time=48:00:00
#SBATCH --signal=USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

export MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
export MASTER_PORT=12835

# A node's two tasks share one agent. At each restart, the agent updates the SLURM_* ranks and the
# values of --master_addr and --master_port.
srun elasticd run --requeue --python "$CONDA_PREFIX/bin/python" train_dpo.py \
    --master_addr=$MASTER_ADDR --master_port=$MASTER_PORT \
    --out_dir runs/dpo
echo DONE
