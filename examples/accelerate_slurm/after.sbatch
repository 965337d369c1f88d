#!/bin/bash
#SBATCH --nodes=4 --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --time=12:00:00 --signal=USR1@120
#SBATCH --requeue --open-mode=append

# elasticd takes the number of nodes, their ranks and the address from srun.
LAUNCHER="elasticd run \
    --config_file fsdp.yaml \
    --mixed_precision bf16 \
    --nproc-per-node 8 \
    --profile accelerate --requeue"

srun $LAUNCHER train.py --output_dir out --checkpointing_steps 500
