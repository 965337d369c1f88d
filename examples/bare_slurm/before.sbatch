#!/bin/bash
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=2
#SBATCH --gpus-per-node=2
#SBATCH --time=48:00:00

export CUDA_LAUNCH_BLOCKING=1
export TORCH_NCCL_BLOCKING_WAIT=1
export NCCL_TIMEOUT=3600
export MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
export MASTER_PORT=12835

pkill -f train_dpo.py
rm -rf "$HOME/.cache/dpo"

srun "$CONDA_PREFIX/bin/python" -u train_dpo.py \
    --master_addr=$MASTER_ADDR --master_port=$MASTER_PORT \
    --out_dir runs/dpo
echo DONE
