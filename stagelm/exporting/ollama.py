"""The Modelfile that makes Ollama prompt a model as training did."""

import logging
import re

from stagelm.encoding.chat import ChatFormat
from stagelm.errors import StagelmError
from stagelm.exporting.gguf_tokenizer import adds_bos
from stagelm.exporting.ollama_template import GoTemplate
from stagelm.exporting.template_parts import TemplateParts

log = logging.getLogger(__name__)

WEIGHTS = "model.gguf"

_STOP = re.compile(r"[!#-~]+")  # a Modelfile has no escapes; the GGUF knows every stop token anyway


def modelfile(chat: ChatFormat, is_for_chats: bool, context: int | None) -> str:
    """Greedy, as `generate` is. By default Ollama would sample, and would punish any token that comes again."""
    stops = filter(_STOP.fullmatch, chat.tokenizer.convert_ids_to_tokens(sorted(chat.stop_ids)))
    lines = [f"FROM ./{WEIGHTS}", "PARAMETER temperature 0", "PARAMETER repeat_penalty 1"]
    lines += [f"PARAMETER num_ctx {context}"] if context else []
    lines += [f'PARAMETER stop "{token}"' for token in stops]
    return "\n".join([*lines, f'TEMPLATE """{_template(chat) if is_for_chats else "{{ .Prompt }}"}"""', ""])


def _template(chat: ChatFormat) -> str:
    parts = TemplateParts(chat)
    if not parts.texts:
        raise StagelmError(
            "This chat template cannot be put into Ollama's syntax, since what it writes around a message depends on "
            "more than its neighbours' roles. Use --format gguf with llama-server, which runs the template as it is."
        )
    lacking = {
        "tools": chat.shows_tools and not parts.style.tools,
        "tool calls": chat.shows_calls and not parts.style.calls,
    }
    for name in (name for name in lacking if lacking[name]):
        log.warning(
            f"Ollama will refuse {name}, since it cannot write them as this chat template does. llama-server can."
        )
    if "/no_think" in chat.source:
        log.warning("In Ollama, /think and /no_think in a system prompt stay text. Train with enable_thinking instead.")
    start = str(chat.tokenizer.bos_token) if adds_bos(chat) else ""
    return GoTemplate(parts, start).text()


def model_name(folder_name: str) -> str:
    return re.sub(r"[^a-z0-9_.-]+", "-", folder_name.lower()).strip("-._")[:80] or "model"
