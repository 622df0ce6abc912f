"""From a DataFrame to a model that is trained, compared with its base, and exported for llama.cpp.

python dataframe.py ROWS.jsonl [BASE]
"""

import logging
import sys

import pandas as pd

import stagelm

logging.basicConfig(format="%(message)s")
logging.getLogger("stagelm").setLevel(logging.INFO)
path, base = sys.argv[1], sys.argv[2] if len(sys.argv) > 2 else "HuggingFaceTB/SmolLM2-135M-Instruct"

frame = pd.read_json(path, lines=True, dtype=False)  # any frame with the columns prompt and answer
test = frame.sample(frac=0.1, random_state=0)
settings = {"model": {"base": base}, "data": {"train": frame.drop(test.index)}}

print(stagelm.estimate("lora", **settings))
run = stagelm.fit("lora", **settings, run_dir="runs/frame")
print(pd.DataFrame(run.history)[["epoch", "train_loss", "valid_loss"]])

result = stagelm.evaluate([base, run], input=test, output="eval", max_new_tokens=96)
print(result)

print(stagelm.export(run, format="gguf", output="frame.gguf"))
