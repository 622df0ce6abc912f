# A model from scratch: stagelm fit --config tiny --data.train FILE
# Its sizes, epochs, learning rate and batch size follow from the data.
run_dir: runs/tiny
model:
  class_path: TinyLM
  init_args:
    tokenizer: bpe
    vocab_size: null
    hidden_size: null
    num_layers: null
    num_heads: null
    intermediate_size: null
data:
  class_path: SupervisedData
warmup_cosine:
  decay_share: 0.6
  final_share: 0.0
