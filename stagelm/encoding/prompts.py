"""A prompt's ids at inference. It is cut only if it leaves no room at all, and then so as to leave a useful amount."""

from stagelm.encoding import cutting
from stagelm.encoding.chat import ChatFormat
from stagelm.errors import BadRowError
from stagelm.reading.conversation import Conversation


def fitted_ids(chat: ChatFormat, prompt: Conversation | str, context: int, new_tokens: int) -> tuple[list[int], bool]:
    """With whether anything was lost. A string is plain text to be continued. A prompt with media is never cut."""
    room = context - min(new_tokens, context // 2)
    if isinstance(prompt, str):
        ids = chat.text_ids(chat.segmenter.shortened(prompt, context, keeps_end=True))
        return (ids[-room:], True) if len(ids) >= context else (ids, False)
    whole = chat.guard(chat.shortened(prompt, context)[0])
    if whole.media:
        return chat.prompt_ids(whole), False
    recent = chat.drop_turns(whole, room)
    ids = chat.prompt_ids(recent)
    if len(ids) < context:
        return ids, len(recent.messages) < len(whole.messages)
    ids = cutting.for_answering(chat, recent, room)
    if len(ids) >= context:
        raise BadRowError(f"the system prompt, tools and calls alone fill the model's context of {context}")
    return ids, True
