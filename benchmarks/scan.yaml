# A 0.8M model for SCAN, with AdamW. It learns slowly enough to be stopped halfway, as a student.
run_dir: runs/scan
model:
  class_path: TinyLM
  init_args:
    tokenizer: bpe
    whitespace_only: true
    hidden_size: 128
    num_layers: 4
    num_heads: 4
    intermediate_size: 320
data:
  class_path: SupervisedData
  init_args:
    epochs: 10
    lr: 1.5e-3
warmup_cosine:
  final_share: 0.01
