# Plain text at character level, with 0.8M parameters and Muon, twice through the text:
# stagelm fit --config shakespeare --data.train train.txt --data.valid valid.txt
run_dir: runs/shakespeare
model:
  class_path: TinyLM
  init_args:
    tokenizer: hybrid
    hidden_size: 128
    num_layers: 4
    num_heads: 4
    intermediate_size: 320
    zero_init: true
data:
  class_path: SupervisedData
  init_args:
    batch_size: 16
    max_length: 128
    epochs: 2
    lr: 8.0e-3
optimizer:
  class_path: Muon
  init_args:
    momentum: 0.9
warmup_cosine:
  decay_share: 0.7
  final_share: 0.02
