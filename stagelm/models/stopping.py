"""That a tuned model stops: which ids end its answers, and whether its base has ever learned the template's own."""

from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from stagelm.encoding.chat import ChatFormat
from stagelm.encoding.segments import Place
from stagelm.errors import StagelmError, printable
from stagelm.models.adapters.base import context_window
from stagelm.reading.conversation import Conversation

_EXCHANGE = [
    {"role": "user", "content": "What is the capital of France?"},
    {"role": "assistant", "content": "The capital of France is Paris."},
]
_LEARNED = 0.01  # the probability of the end token after that answer; a base model gives it a millionth or less
_FAR_LIKELIER = 100


def declared_stop_ids(model: PreTrainedModel) -> set[int]:
    """Its generation config and its config often differ."""
    in_config = getattr(model.config.get_text_config(), "eos_token_id", None)
    return as_ids(model.generation_config.eos_token_id) | as_ids(in_config)


def as_ids(declared: int | list[int] | None) -> set[int]:
    if declared is None:
        return set()
    ids = declared if isinstance(declared, list | tuple) else [declared]
    if not all(isinstance(token, int) for token in ids):
        shown = printable(str(declared), 60)
        raise StagelmError(f"The model's eos_token_id is {shown}, not token ids. Fix its generation_config.json.")
    return set(ids)


def untrained_markers(model: Any, chat: ChatFormat) -> list[int]:
    """The template's own tokens, if the model does not end an answer with them, as a base model does not."""
    if chat.end_id in declared_stop_ids(model) or _known_end(model, chat) is None:
        return []
    ids, log_probs = _after_an_answer(model, chat)
    if log_probs[chat.end_id].exp() >= _LEARNED:
        return []
    known = {chat.tokenizer.bos_token_id, *declared_stop_ids(model)}
    return sorted((set(ids) & chat.tokenizer.added_tokens_decoder.keys()) - known | {chat.end_id})


@torch.no_grad()
def copy_known_end(model: Any, chat: ChatFormat) -> None:
    """The end token starts as a copy of the one that ends documents, if that is far likelier after an answer.

    From its own row, or from the mean of all, it would take a long run to be written at all.
    """
    known, head = _known_end(model, chat), model.get_output_embeddings()
    _, log_probs = _after_an_answer(model, chat)
    if known is None or (log_probs[known] - log_probs[chat.end_id]).exp() < _FAR_LIKELIER:
        return
    for values in (model.get_input_embeddings().weight, head.weight, getattr(head, "bias", None)):
        if values is not None:
            values[chat.end_id] = values[known]


@torch.no_grad()
def _after_an_answer(model: Any, chat: ChatFormat) -> tuple[list[int], Tensor]:
    """The ids of a short exchange, and the log-probs in the place of its end token: [vocabulary]."""
    conversation = Conversation(_EXCHANGE)
    prompt = chat.prompt_text(conversation.before(1))
    texts = [(prompt, Place.START), (chat.answer_text(conversation, prompt), chat.answer_place(prompt))]
    ids = [token for part in chat.segmenter.encode(texts) for token in part]
    row = ids[-(context_window(model.config) or len(ids)) : -1]
    return ids, model(input_ids=torch.tensor([row], device=model.device)).logits[0, -1].float().log_softmax(-1)


def _known_end(model: PreTrainedModel, chat: ChatFormat) -> int | None:
    special = chat.tokenizer.added_tokens_decoder.keys() - {chat.end_id}
    return next((i for i in (*sorted(declared_stop_ids(model)), chat.tokenizer.eos_token_id) if i in special), None)
