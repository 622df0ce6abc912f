# GRPO with exact match as the reward, tuned for a TinyLM: stagelm fit --config grpo --model.base RUN --data.train FILE
# For a pretrained model, add --model.lora_rank 16 --data.lr 2e-5
run_dir: runs/grpo
model:
  class_path: GRPO
  init_args:
    rewards: exact_match
    group_size: 8
    drop_flat_groups: true
    lora_rank: 0
data:
  class_path: PromptData
  init_args:
    batch_size: 32
    epochs: 1
    lr: 1.0e-4
