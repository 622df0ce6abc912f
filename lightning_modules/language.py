"""What a language model does with a batch: predict its labels, or answer its prompts."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.nn import functional
from transformers import PreTrainedModel

from stagelm import ranks
from stagelm.batch import Batch, Example
from stagelm.contracts import Answer
from stagelm.generation.loop import Request, complete
from stagelm.lightning_modules.tallies import Outcome
from stagelm.tokenization.chat import ChatFormat
from stagelm.tokenization.decoding import decode

_CONTINUED_TOKENS = 64


def next_token_outcome(hidden: Tensor, head: nn.Module, batch: Batch) -> Outcome:
    """Cross-entropy from `hidden` [nodes, size], with logits for the labelled nodes only."""
    logits = head(hidden.index_select(0, batch.label_nodes)).float()  # [labels, vocabulary]
    losses = functional.cross_entropy(logits, batch.targets, reduction="none")
    correct = logits.argmax(-1) == batch.targets
    return Outcome((losses * batch.weights).sum(), batch.label_count, {"accuracy": (correct * batch.weights).sum()})


def answer_examples(network: PreTrainedModel, chat: ChatFormat, examples: Sequence[Example]) -> list[Answer]:
    """Greedy answers to the examples' last prompts. Plain text is continued from its first half."""
    context = network.config.get_text_config().max_position_embeddings
    requests, references = [], []
    for example in examples:
        tokens = example.tokens.tolist()
        split = example.prompt_length or max(len(tokens) // 2, 1)
        reference = tokens[split:] if example.prompt_length else tokens[split:][:_CONTINUED_TOKENS]
        # The same text can be spelled with more tokens than the reference has, but hardly with twice as many.
        limit = 2 * len(reference) + 8 if example.prompt_length else len(reference)
        requests.append(Request(tokens[:split], min(limit, context - split)))
        references.append(reference)
    # Without autocast, so that these are the answers that `stagelm generate` gives.
    with _in_step_with_other_ranks(network), torch.autocast(network.device.type, enabled=False):
        outputs = complete(network, requests, chat.stop_ids, batch_size=max(len(requests), 1))

    def text(ids: Sequence[int]) -> str:
        return decode(chat.tokenizer, ids[:-1] if ids[-1] in chat.stop_ids else ids)

    answers = []
    for request, reference, output in zip(requests, references, outputs, strict=True):
        ended = output[-1] in chat.stop_ids and reference[-1] in chat.stop_ids
        exact = ended and text(output).strip() == text(reference).strip()
        answers.append(Answer(decode(chat.tokenizer, request.prompt), text(reference), text(output), exact))
    return answers


@contextmanager
def _in_step_with_other_ranks(network: PreTrainedModel) -> Iterator[None]:
    """Under FSDP a forward pass needs every rank, so those that have finished keep making idle ones."""
    if not any(isinstance(module, FSDPModule) for module in network.modules()):
        yield
        return

    def announce(*_: object) -> None:
        ranks.largest(True)

    with network.register_forward_pre_hook(announce):
        yield
    while ranks.largest(False):
        network(input_ids=torch.zeros(1, 1, dtype=torch.long, device=network.device), use_cache=False)
