# A decision model, as run on Banking77: stagelm fit --config decider --data.train train.csv --data.test test.csv
# For images or video, set --model.base to a model that takes them, such as HuggingFaceTB/SmolVLM-256M-Instruct.
run_dir: runs/decider
model:
  class_path: Decider
  init_args:
    base: HuggingFaceTB/SmolLM2-135M
    lora_dropout: 0.0
data:
  class_path: DecisionData
  init_args:
    batch_size: 32
    epochs: 2
    lr: 8.0e-4
warmup_cosine:
  final_share: 0.02
