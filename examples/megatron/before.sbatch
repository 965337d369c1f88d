#!/bin/bash
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8

MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
LAUNCHER="python -u -m torch.distributed.run \
    --nnodes $SLURM_NNODES --nproc_per_node ${GPUS_PER_NODE:-8} \
    --rdzv_endpoint $MASTER_ADDR:6000 --rdzv_backend c10d \
    --max_restarts 0 --tee 3"
ARGS="--global-batch-size 16 --train-iters ${TRAIN_ITERS:-5000} --save-interval 20 \
    --save checkpoints/sft --load checkpoints/sft \
    --finetune --reset-progress --no-load-optim --no-load-rng"

srun --kill-on-bad-exit=1 bash -c \
    "$LAUNCHER --node_rank \$SLURM_PROCID --role \$SLURMD_NODENAME: pretrain_gpt.py $ARGS" \
    2>&1 | tee -a train.log
