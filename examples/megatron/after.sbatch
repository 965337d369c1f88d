#!/bin/bash
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --no-kill
#SBATCH --signal=USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

# Once this run has saved, the profile removes the last four flags of ARGS. It also treats exit
# status 0 before --train-iters as a failure.
LAUNCHER="elasticd run --profile megatron --requeue \
    --nnodes 1:$SLURM_NNODES --node-sizes 1,2 --nproc_per_node ${GPUS_PER_NODE:-8} --tee 3"
ARGS="--global-batch-size 16 --train-iters ${TRAIN_ITERS:-5000} --save-interval 20 \
    --save checkpoints/sft --load checkpoints/sft \
    --finetune --reset-progress --no-load-optim --no-load-rng"

# The job continues if the second node is lost. To outlive the first, it needs a third node or etcd.
srun --no-kill --kill-on-bad-exit=0 --wait=0 bash -c \
    "exec $LAUNCHER --node_rank \$SLURM_PROCID --role \$SLURMD_NODENAME: pretrain_gpt.py $ARGS" \
    2>&1 | tee -a train.log
