# SCAN (Lake and Baroni, 2018) as prompt/answer JSONL, with 0.8M parameters and one token a word:
# stagelm fit --config scan --data.train train.jsonl --data.test test.jsonl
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
