# LoRA on a Hugging Face decoder: stagelm fit --config lora --model.base NAME --data.train FILE
# The epochs, learning rate, batch size and dtype follow from the base and the data.
run_dir: runs/lora
model:
  class_path: LoraLM
  init_args:
    lora_dropout: 0.0
data:
  class_path: SupervisedData
warmup_cosine:
  decay_share: 0.6
  final_share: 0.0
