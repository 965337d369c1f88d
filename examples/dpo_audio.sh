#!/usr/bin/env bash
# IPO on a GPT of 32 layers over text and audio tokens, on a node's GPUs. For several nodes, add
# --nnodes and the rendezvous flags to LAUNCH. Further arguments go to the trainer and override these.
# An elastic job, such as --nnodes 2:4, also needs --global_batch_size.
set -euo pipefail

# shellcheck disable=SC2086
exec elasticd run ${LAUNCH:---nproc-per-node gpu} -m elasticd.trainer.dpo \
  --master_addr="${MASTER_ADDR:-}" --master_port="${MASTER_PORT:-}" \
  --out_dir=runs/audio --data_dir=data --local_cache_dir="${TMPDIR:-/tmp}/elasticd-dpo-$UID" \
  --train_filename=train.bin --train_metas_filename=train.jsonl --train_info_filename=train.json \
  --val_filename=val.bin --val_metas_filename=val.jsonl --val_info_filename=val.json \
  --n_layer=32 --n_head=32 --d_head=128 --n_kv_head=4 \
  --use_rotary_pos_emb=True --rope_theta=500_000 --use_qk_norm=True --activation_f=silu \
  --embed_scale_factor=10.0 --global_every_n_layers=1 --attention_type=tao \
  --block_size=14_080 --t_text=2048 --t_audio=12_000 --t_memmap=12_000 \
  --t_data_memmap=12_000 --data_coarse_n_codebooks=0 --coarse_n_codebooks=0 \
  --semantic_codebook_weight=4.0 --last_codebook_weight=0.5 \
  --do_ipo=True --dpo_beta=20.0 --sft_loss_scale=0.0 \
  --learning_rate=5e-6 --min_lr=1e-7 --warmup_iters=50 --max_iters=546 --grad_clip=0.1 \
  --batch_size=1 --gradient_accumulation_steps=2 \
  --eval_interval=100 --eval_iters=10 --eval_loss_batch_size=2 --step_save_iters=4_000 \
  --fsdp=True --sharding_strategy=full_shard --grad_checkpointing=True --dtype=bfloat16 \
  --shuffle_data=True --local_shuffle_data=False --custom_seed_offset=0 \
  --preload_checkpoint=base/model.safetensors --preload_strict=True --model_cache_loss_name=base \
  --wandb_log=True --wandb_project=dpo --wandb_run_name=audio \
  "$@"
