#!/bin/bash
# Submit this script with: sbatch $(elasticctl exclude) after.sbatch
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=2
#SBATCH --gres=gpu:2
#SBATCH --signal=USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append

# The profile adds elasticd's callback. A restart continues from the newest snapshot in memory, or
# else from the newest complete checkpoint.
srun elasticd run --requeue --profile lightning main.py fit \
    --trainer.devices 2 --trainer.strategy deepspeed_stage_1 \
    --trainer.default_root_dir runs/tts \
    --checkpoint.filename 'model-{step:02d}-{train_loss:.4f}'
