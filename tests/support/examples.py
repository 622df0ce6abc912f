"""What the command would learn from a file, as text."""

import functools
import json
from dataclasses import dataclass
from itertools import groupby

from stagelm.encoding.storage import load_tokenizer
from support.command import stagelm


@dataclass
class Inspected:
    texts: list[str]  # of each example
    learned: list[list[str]]  # of each example, the stretches that bear loss
    last_ids: list[int]
    report: str


def inspected(path, tokenizer, *flags):
    outcome = stagelm("inspect", path, "--tokenizer", tokenizer, "--json", *flags, cwd=tokenizer.parent).ok()
    decode, examples = _load(tokenizer).decode, [json.loads(line) for line in outcome.out.splitlines()]
    stretches = [groupby(zip(e["tokens"], e["loss_mask"], strict=True), lambda pair: pair[1]) for e in examples]
    learned = [[decode([token for token, _ in run]) for bears_loss, run in own if bears_loss] for own in stretches]
    return Inspected([decode(e["tokens"]) for e in examples], learned, [e["tokens"][-1] for e in examples], outcome.err)


_load = functools.cache(load_tokenizer)


def save_tokenizer(folder, markers=("<|im_start|>", "<|im_end|>"), template="chatml", **named):
    """One token a byte."""
    from stagelm.encoding.storage import set_template
    from stagelm.encoding.training import train_hybrid

    tokenizer = train_hybrid([], 300)
    tokenizer.add_special_tokens({"extra_special_tokens": list(markers), **named})
    set_template(tokenizer, template)
    tokenizer.save_pretrained(folder)
    return folder
