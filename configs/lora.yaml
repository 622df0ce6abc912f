# LoRA on a Hugging Face decoder: stagelm fit --config lora --model.base NAME --data.train FILE
run_dir: runs/lora
model:
  class_path: LoraLM
data:
  class_path: SupervisedData
  init_args:
    batch_size: 8
    epochs: 2
    lr: 3.0e-4
