# The reference recipe: stagelm fit --config tiny --data.train FILE
# To give the stages their own data, copy this file and add `train:` to each.
run_dir: runs/tiny
model:
  class_path: TinyLM
  init_args:
    tokenizer: hybrid
data:
  class_path: SupervisedData
  init_args:
    batch_size: 64
    stages:
      - {epochs: 3, lr: 8.0e-4}
      - {epochs: 7, lr: 4.0e-4}
      - {epochs: 3, lr: 1.5e-4}
