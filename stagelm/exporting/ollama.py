"""The Modelfile that makes Ollama prompt a model as training did."""

import logging
import re

from stagelm.encoding.chat import ChatFormat
from stagelm.encoding.templates import TEMPLATES
from stagelm.errors import StagelmError
from stagelm.exporting.gguf_tokenizer import adds_bos
from stagelm.exporting.ollama_template import GoTemplate, from_built_in, with_default_system
from stagelm.exporting.template_parts import TemplateParts

log = logging.getLogger(__name__)

WEIGHTS = "model.gguf"

_REFUSED = "Ollama will refuse {}, since it cannot write them as this chat template does. llama-server can."
_STOP = re.compile(r"[!#-~]+")  # a Modelfile has no escapes; the GGUF knows every stop token anyway


def modelfile(chat: ChatFormat, is_for_chats: bool, context: int | None, system: str | None) -> str:
    """Greedy, as `generate` is. By default Ollama would sample, and would punish any token that comes again."""
    stops = filter(_STOP.fullmatch, chat.tokenizer.convert_ids_to_tokens(sorted(chat.stop_ids)))
    lines = [f"FROM ./{WEIGHTS}", "PARAMETER temperature 0", "PARAMETER repeat_penalty 1"]
    if context:
        lines.append(f"PARAMETER num_ctx {context}")
    lines += [f'PARAMETER stop "{token}"' for token in stops]
    template = _template(chat) if is_for_chats else "{{ .Prompt }}"
    if system and "/no_think" in chat.source and re.search("/(no_)?think", system):
        raise StagelmError(
            "Ollama would take the /think or /no_think in this run's system prompt for text. Use --format gguf with "
            "llama-server, which runs the chat template as it is."
        )
    if system and '"""' not in system and re.sub("[\n\t]", "", system).isprintable():
        lines.append(f'SYSTEM """{system}"""')
    elif system:  # Ollama would drop some of its characters from a Modelfile
        template = with_default_system(template, system)
    return "\n".join([*lines, f'TEMPLATE """{template}"""', ""])


def _template(chat: ChatFormat) -> str:
    added_by_ollama = str(chat.tokenizer.bos_token) if adds_bos(chat) else ""
    if chat.source in TEMPLATES.values():
        return from_built_in(chat, added_by_ollama)
    parts = TemplateParts(chat)
    if not parts.texts:
        raise StagelmError(
            "This chat template cannot be put into Ollama's syntax, since what it writes around a message depends on "
            "more than its neighbours' roles. Use --format gguf with llama-server, which runs the template as it is."
        )
    if chat.shows_tools and not parts.style.tools:
        log.warning(_REFUSED.format("tools"))
    if chat.shows_calls and not parts.style.calls:
        log.warning(_REFUSED.format("tool calls"))
    if "/no_think" in chat.source:
        log.warning("In Ollama, /think and /no_think in a system prompt stay text. Train with enable_thinking instead.")
    return GoTemplate(parts, added_by_ollama).text()


def model_name(folder_name: str) -> str:
    return re.sub(r"[^a-z0-9_.-]+", "-", folder_name.lower()).strip("-._")[:80] or "model"
