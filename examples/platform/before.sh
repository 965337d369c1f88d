#!/bin/bash
# The platform sets MASTER_ADDR and MASTER_PORT, and WORLD_SIZE and RANK, which count nodes.
rm -rf output/checkpoints output/ema_checkpoints
LR=$(awk "BEGIN { print 1e-5 * $WORLD_SIZE }")

torchrun --nnodes=$WORLD_SIZE --node_rank=$RANK --nproc_per_node=${GPUS_PER_NODE:-8} \
    --master_addr=$MASTER_ADDR --master_port=$MASTER_PORT \
    train.py --tini=-1 --video_data_path= --lr=$LR --output output/checkpoints
sleep 120
