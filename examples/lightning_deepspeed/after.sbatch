#!/bin/bash
# Submit this script with: sbatch $(elasticctl exclude) after.sbatch
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=2
#SBATCH --gres=gpu:2
#SBATCH --signal=USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append

# Once the run has saved, the profile adds --ckpt_path with the newest complete checkpoint.
srun elasticd run --requeue --profile lightning main.py fit \
    --trainer.devices 2 --trainer.strategy deepspeed_stage_1 \
    --trainer.default_root_dir runs/tts \
    --trainer.callbacks+=elasticd.trainer.lightning.ElasticCallback \
    --checkpoint.filename 'model-{step:02d}-{train_loss:.4f}'
