"""Run as a script, in a folder with data: a user's first commands, one after the other in one process."""

import contextlib
import platform
import sys
from pathlib import Path

from stagelm.cli import main

QUICK = "--data.batch_size=8 --verdict.rows=2 --sample_answers.count=0 --threads=2"
PAIRS = "--data.train=train.jsonl --data.valid=valid.jsonl --data.epochs=2"
TINY = f"--config=tiny {PAIRS} --model.hidden_size=64 --model.num_layers=2 --model.num_heads=2"
ANSWER = "--input=valid.jsonl --max_new_tokens=12"
COMMANDS = {
    "stopped": f"fit {TINY} {QUICK} --trainer.max_steps=3",
    "tiny": f"fit {TINY} {QUICK}",
    "tiny-answers": f"generate runs/tiny {ANSWER}",
    "lora": f"fit --config=lora {QUICK} {PAIRS} --model.base=runs/tiny --model.dtype=float32",
    "lora-answers": f"generate runs/lora {ANSWER}",
    "int8": f"fit --config=lora {QUICK} {PAIRS} --model.base=runs/tiny --model.dtype=int8 --run_dir=runs/int8",
    "int8-answers": f"generate runs/int8 {ANSWER} --dtype=int8",
    "classifier": f"fit --config=classifier {QUICK} --model.base=encoder --data.train=labels.csv --data.valid=new.csv"
    " --data.epochs=2",
    "classifier-answers": "decide runs/classifier --input=new.csv",
    "evaluation": "evaluate runs/tiny runs/lora --input=valid.jsonl --metrics=loss --output=evaluation",
    "export": "export runs/lora --format=merged --output=merged",
}

if __name__ == "__main__":
    for name, command in COMMANDS.items():
        print(platform.system(), platform.machine(), name, flush=True)
        with Path(f"{name}.out").open("w", encoding="utf-8") as out, contextlib.redirect_stdout(out):
            main(command.split() + ([f"--trainer.precision={sys.argv[1]}"] if command.startswith("fit") else []))
    from stagelm.jobs.trainer import usual_precision
    from stagelm.simd import launch

    Path("machine.out").write_text(f"{launch.threads()} threads, {usual_precision('cpu', False)}")
