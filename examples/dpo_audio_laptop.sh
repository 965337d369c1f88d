#!/usr/bin/env bash
# dpo_audio.sh at a size for a laptop: generated pairs of 3 streams, and random initial weights.
set -euo pipefail

data=runs/audio-laptop/data
python -m elasticd.trainer.dpo.sample --tokens "$data"
for split in train val; do
  [[ -e $data/$split.json ]] ||
    python -m elasticd.trainer.dpo.pack "$data/$split-tokens.jsonl" "$data/$split" \
      --vocabulary 32 --t_data_memmap 16
done

CUDA_VISIBLE_DEVICES='' LAUNCH=${LAUNCH:---nproc-per-node 2} exec "$(dirname "$0")/dpo_audio.sh" \
  --out_dir=runs/audio-laptop --data_dir="$data" --preload_checkpoint=None --wandb_log=False \
  --n_layer=2 --n_head=4 --d_head=16 --n_kv_head=2 --global_every_n_layers=2 --window_size=8 \
  --block_size=64 --t_text=32 --t_audio=16 --t_data_memmap=16 \
  --data_coarse_n_codebooks=2 --coarse_n_codebooks=2 --dtype=float32 \
  --dpo_beta=2 --learning_rate=3e-3 --warmup_iters=10 --max_iters=100 --grad_clip=1 \
  --batch_size=6 --gradient_accumulation_steps=1 --eval_interval=50 --eval_loss_batch_size=32 \
  "$@"
