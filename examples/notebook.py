"""From a list of dicts to a model's answers, with no config and no data file. Each `# %%` starts a notebook's cell.

python notebook.py
"""

# %% Rows in memory. A datasets.Dataset does as well.
import itertools
import random

from lightning.pytorch import Trainer
from lightning.pytorch.tuner import Tuner

from stagelm.callbacks import Progress, WarmupCosine
from stagelm.datamodules import SupervisedData
from stagelm.lightning_modules import TinyLM

words = ["".join(letters) for letters in itertools.product("abcdef", repeat=3)]
random.Random(0).shuffle(words)
rows = [{"prompt": word, "answer": word[::-1]} for word in words]
data = SupervisedData(train=rows[10:], test=rows[:10], epochs=40, batch_size=32)

# %% Find a learning rate, then train.
model = TinyLM(tokenizer="hybrid", hidden_size=48, num_layers=2, num_heads=4, intermediate_size=96, lr=1e-3)
trainer = Trainer(default_root_dir="runs/notebook", callbacks=[WarmupCosine(), Progress()], log_every_n_steps=5)
Tuner(trainer).lr_find(model, datamodule=data, min_lr=1e-4, max_lr=0.1, num_training=30)
print(f"The learning rate is now {model.lr:.2g}")
trainer.fit(model, datamodule=data)

# %% A list of answers for each batch.
answers = [answer for batch in trainer.predict(model, datamodule=data) for answer in batch]
for row, answer in zip(rows[:10], answers, strict=True):
    print(row["prompt"], "->", answer)
