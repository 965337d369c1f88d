#!/bin/bash
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=8
#SBATCH --gres=gpu:2
#SBATCH -x gpu17

srun python -m debugpy --listen 5678 --wait-for-client main.py fit \
    --trainer.devices 2 --trainer.strategy deepspeed_stage_1 \
    --trainer.default_root_dir runs/tts \
    --checkpoint.filename model-{step:02d}-{train_loss:.4f} \
    --ckpt_path runs/tts/last.ckpt
