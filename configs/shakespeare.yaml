# Plain text at character level, with 0.8M parameters and Muon, in 500 steps of 16 windows:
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
data:
  class_path: SupervisedData
  init_args:
    batch_size: 16
    max_length: 64
    epochs: 1
    lr: 7.0e-3
optimizer:
  class_path: Muon
  init_args:
    momentum: 0.85
warmup_cosine:
  final_share: 0.1
trainer:
  limit_train_batches: 500  # remove this to train on all of the text
