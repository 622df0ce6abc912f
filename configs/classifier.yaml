# A small encoder for a table of texts and labels: stagelm fit --config classifier --data.train train.csv
# For other languages, set --model.base to sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2.
run_dir: runs/classifier
model:
  class_path: Decider
  init_args:
    base: sentence-transformers/all-MiniLM-L6-v2
    lora_rank: 0
    weight_decay: 0.01
data:
  class_path: DecisionData
  init_args:
    max_length: 8192
warmup_cosine:
  warmup_share: 0.06
  final_share: 0.0
