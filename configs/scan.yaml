# SCAN (Lake and Baroni, 2018) as prompt/answer JSONL, with 0.2M parameters, one token a word, and Muon:
# stagelm fit --config scan --data.train train.jsonl --data.test test.jsonl
run_dir: runs/scan
model:
  class_path: TinyLM
  init_args:
    tokenizer: bpe
    whitespace_only: true
    hidden_size: 64
    num_layers: 4
    num_heads: 4
    intermediate_size: 192
    zero_init: true
data:
  class_path: SupervisedData
  init_args:
    batch_size: 64
    epochs: 4
    lr: 8.0e-3
optimizer:
  class_path: Muon
  init_args:
    momentum: 0.9
warmup_cosine:
  decay_share: 0.6
  final_share: 0.01
