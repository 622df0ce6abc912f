# On-policy distillation, tuned for a TinyLM:
# stagelm fit --config distill --model.base STUDENT --model.teacher TEACHER --data.train FILE
# For a pretrained student, add --model.lora_rank 16 --data.lr 1e-4
run_dir: runs/distill
model:
  class_path: Distiller
  init_args:
    group_size: 2
    lora_rank: 0
data:
  class_path: PromptData
  init_args:
    batch_size: 64
    epochs: 1
    lr: 2.0e-4
