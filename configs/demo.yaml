# Times in words to digits: "quarter to four in the afternoon" is 15:45. The command makes the data.
run_dir: runs/demo
model:
  class_path: TinyLM
  init_args:
    tokenizer: bpe
    hidden_size: 128
    num_layers: 3
    num_heads: 4
    intermediate_size: 320
data:
  class_path: SupervisedData
  init_args:
    test: runs/demo-data/test.jsonl
    batch_size: 64
    max_length: 48
    stages:  # "three forty five pm", then "quarter to four pm", then both
      - {train: runs/demo-data/digital.jsonl, valid: runs/demo-data/digital-valid.jsonl, epochs: 6, lr: 2.0e-3}
      - {train: runs/demo-data/dial.jsonl, valid: runs/demo-data/dial-valid.jsonl, epochs: 3, lr: 2.0e-3}
      - {train: runs/demo-data/mixed.jsonl, valid: runs/demo-data/mixed-valid.jsonl, epochs: 5, lr: 1.0e-3}
