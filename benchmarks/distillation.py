"""SmolLM2-135M-Instruct learns from SmolLM2-360M-Instruct, on the questions of GSM8K."""

import json
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel

from benchmarks.harness import SMOL, Setup, call, fit, report, table
from stagelm.generation import Generator

_TEACHER = "HuggingFaceTB/SmolLM2-360M-Instruct"
_STEPS, _PROMPTS, _NEW_TOKENS, _TEST_ROWS = 24, 8, 48, 32


def _questions(path: Path, count: int) -> list[str]:
    return [json.loads(line)["question"] for line in path.read_text(encoding="utf-8").splitlines()[:count]]


@torch.no_grad()
def against_the_teacher(student: str, test: str) -> None:
    """By plain Transformers, on the student's own sampled answers: nats a token, over the whole vocabulary."""
    tokenizer = AutoTokenizer.from_pretrained(SMOL, padding_side="left")
    chats = [[{"role": "user", "content": question}] for question in _questions(Path(test), _TEST_ROWS)]
    prompts: Any = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
    student_model: Any = Generator(student, "cpu").model
    torch.manual_seed(0)
    tokens = student_model.generate(
        **prompts, max_new_tokens=_NEW_TOKENS, do_sample=True, top_k=0, top_p=1.0, temperature=1.0
    )
    answers = tokens[:, prompts["input_ids"].shape[1] :]
    is_end = answers == tokenizer.eos_token_id
    is_written = is_end.cumsum(1) == is_end.long()
    mask = torch.cat([prompts["attention_mask"], is_written], 1)

    def log_probs(model: PreTrainedModel) -> torch.Tensor:
        positions = (mask.cumsum(1) - 1).clamp(min=0)
        logits = model(tokens, mask, positions, logits_to_keep=answers.shape[1] + 1).logits
        return logits[:, :-1][is_written].log_softmax(-1)

    ours, theirs = (
        log_probs(student_model),
        log_probs(AutoModelForCausalLM.from_pretrained(_TEACHER, dtype=torch.float32)),
    )
    report(kl=(ours.exp() * (ours - theirs)).sum(1).mean().item(), loss=-(ours.exp() * theirs).sum(1).mean().item())


def run(setup: Setup) -> str:
    questions, flags = _questions(setup.data / "gsm8k/train.jsonl", (_STEPS + 1) * _PROMPTS), []
    for use, texts in {"valid": questions[:_PROMPTS], "train": questions[_PROMPTS:]}.items():
        (setup.scratch / f"{use}.jsonl").write_text("".join(json.dumps({"prompt": text}) + "\n" for text in texts))
        flags.append(f"--data.{use}={setup.scratch / use}.jsonl")
    flags += [f"--model.base={SMOL}", f"--model.teacher={_TEACHER}", "--model.lora_rank=16", "--data.lr=3e-4"]
    flags += [f"--data.batch_size={_PROMPTS}", f"--model.max_new_tokens={_NEW_TOKENS}"]
    trained, rows = fit(setup, "distill", *flags, run_dir=setup.scratch / "student"), []
    for name, student in {"before": SMOL, f"after {_STEPS} steps": setup.scratch / "student"}.items():
        scores = call(setup, against_the_teacher, student=student, test=setup.data / "gsm8k/test.jsonl").report
        rows.append([name, f"{scores['kl']:.3f}", f"{scores['loss']:.3f}"])
    header = ["Student", "KL divergence from the teacher", "The teacher's loss on its tokens"]
    return f"{table(header, rows)}\n\nThe fit takes {trained.seconds / 60:.0f} minutes."
