"""Saved rollouts as supervised data: which of them to learn, and from their tokens or their text."""

from itertools import groupby

from stagelm.encoding.chat import ChatFormat
from stagelm.encoding.decoding import decode
from stagelm.encoding.masking import Masked, Masking
from stagelm.encoding.segments import Place
from stagelm.errors import BadRowError
from stagelm.reading.conversation import Conversation
from stagelm.rollouts.sample import Sample, Status
from stagelm.rollouts.scoring import response_mask


def why_left_out(sample: Sample, masking: Masking) -> str | None:
    """These are no faults of the file, so they do not count as bad rows."""
    if not sample.is_usable:
        return "remove_sample is set" if sample.remove_sample else f"its status is {sample.status}"
    if masking.min_reward is None:
        return None
    reward = sample.reward_value(masking.reward_key)
    return f"its reward, {reward:g}, is below min_reward" if reward < masking.min_reward else None


def as_sampled(sample: Sample, prompt: Conversation, chat: ChatFormat, max_length: int) -> Masked | None:
    """Its very tokens and mask, if they are this tokenizer's. Otherwise None: it is to be learned as text."""
    tokens, start, size = sample.tokens, len(sample.tokens) - sample.response_length, len(chat.tokenizer)
    is_ours = 0 < start < len(tokens) and all(type(token) is int and 0 <= token < size for token in tokens)
    if is_ours:
        ends = (len(tokens), len(tokens) - (tokens[-1] in chat.stop_ids))
        is_ours = sample.response.strip() in (decode(chat.tokenizer, tokens[start:end]).strip() for end in ends)
        is_ours = is_ours and _shows(decode(chat.tokenizer, tokens[:start]), prompt, chat)
    if not is_ours:
        if sample.effective_response_length < sample.response_length or sample.status == Status.TRUNCATED:
            raise BadRowError(
                "its tokens are not this tokenizer's, and its text alone cannot be learned, since it is truncated or "
                "partly masked; train with the tokenizer that sampled it"
            )
        return None
    if len(tokens) > max_length:
        raise BadRowError(f"it takes {len(tokens):,} tokens, more than max_length {max_length:,}")
    mask = response_mask(sample)
    stretches = groupby(range(start, len(tokens)), lambda i: mask[i - start])
    runs = [list(run) for bears_loss, run in stretches if bears_loss]
    if not runs:
        raise BadRowError("its loss_mask leaves nothing to learn")
    return Masked(tokens, [(run[0], run[-1] + 1) for run in runs], start)


def _shows(decoded: str, prompt: Conversation, chat: ChatFormat) -> bool:
    """Two tokenizers may well agree on a short response. The template that was used is not known, but the texts are."""
    last, plain = prompt.messages[-1], chat.segmenter.plain(Place.WITHIN_TEXT)
    texts = [part for part in last.get("parts", [last["content"]]) if isinstance(part, str)]
    normal = (decode(chat.tokenizer, plain.encode(text, add_special_tokens=False).ids) for text in texts)
    return all(text.strip() in decoded for text in normal)
