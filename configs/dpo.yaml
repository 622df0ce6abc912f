# Preferences: stagelm fit --config dpo --model.base NAME_OR_RUN --data.train FILE
# For single answers with a true or false label, add --model.loss kto
run_dir: runs/dpo
model:
  class_path: PreferenceLM
  init_args:
    loss: dpo
    beta: 0.1
data:
  class_path: PreferenceData
  init_args:
    batch_size: 8
    epochs: 1
    lr: 5.0e-4
