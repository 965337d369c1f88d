#!/bin/bash
#SBATCH --nodes=4 --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --time=12:00:00

first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)

LAUNCHER="accelerate launch \
    --config_file fsdp.yaml \
    --mixed_precision bf16 \
    --num_machines $SLURM_NNODES --num_processes $((8 * SLURM_NNODES)) \
    --main_process_ip $first_node --main_process_port 29500 \
    --machine_rank $SLURM_NODEID"

srun $LAUNCHER train.py --output_dir out --checkpointing_steps 500
