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
warmup_cosine:
  decay_share: 0.6
  final_share: 0.0
