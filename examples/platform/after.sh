#!/bin/bash
# The platform sets MASTER_ADDR and MASTER_PORT, and WORLD_SIZE and RANK, which count nodes.
set -euo pipefail
# A static job keeps its size, so the learning rate is the same after every restart.
LR=$(awk "BEGIN { print 1e-5 * $WORLD_SIZE }")

exec elasticd run --nnodes=$WORLD_SIZE --node_rank=$RANK --nproc_per_node=${GPUS_PER_NODE:-8} \
    --master_addr=$MASTER_ADDR --master_port=$MASTER_PORT \
    --checkpoint-dir output/checkpoints --checkpoint-glob 'step-*.pt' \
    --resume-add '--resume ${checkpoint}' \
    train.py --tini=-1 --video_data_path='' --lr=$LR --output output/checkpoints
