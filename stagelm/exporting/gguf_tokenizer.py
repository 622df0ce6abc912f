"""A fast tokenizer in llama.cpp's terms.

llama.cpp does not read a tokenizer's pipeline. It has a fixed set of them, chosen by name, so ours must be matched
to one that gives the same ids.
"""

import json
import logging
import re
from collections.abc import Iterator
from typing import Any

from gguf import GGUFWriter, TokenType

from stagelm.encoding.chat import ChatFormat
from stagelm.encoding.decoding import BYTE_TOKEN, bytes_of
from stagelm.encoding.rendering import ASKING
from stagelm.encoding.segments import UNICODE_FORMS, pipeline_steps
from stagelm.encoding.storage import user_tokens
from stagelm.encoding.training import WHITESPACE_ONLY
from stagelm.errors import StagelmError, printable
from stagelm.reading.conversation import Conversation

log = logging.getLogger(__name__)

_LLAMA3 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+"
    r"|\s+(?!\S)|\s+"
)
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"


def _by_letter_case(ending: str, digits: str) -> str:
    words = "|".join(rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}{a}{_LOWER}{b}{ending}" for a, b in ("*+", "+*"))
    return words + rf"|\p{{N}}{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"


# llama.cpp's name for each series of splits. None of its own splits on whitespace alone, but "bloom" adds only a few
# marks, which makes no difference to a vocabulary that joins none of them to anything.
_SPLITTERS = {
    ("gpt-2",): "gpt-2",
    ("digits", "gpt-2"): "smollm",
    (_LLAMA3,): "llama-bpe",
    (_LLAMA3.replace("{1,3}", ""),): "qwen2",
    (_by_letter_case("", ""),): "tekken",
    (_by_letter_case("(?i:'s|'t|'re|'ve|'m|'ll|'d)?", "{1,3}"),): "gpt-4o",
    (WHITESPACE_ONLY,): "bloom",
}
_KEEPING = {False: "Isolated", True: "Removed"}  # the two ways to say that each match is a piece
_UNSPLIT_BY_BLOOM = re.compile(r" ?[^(\s|.,!?…。，、।۔،)\ufffd]+| ?\ufffd")
# GGUF has no list of stop tokens. llama.cpp ends an answer on EOS, and on the token of each of these roles.
_STOP_ROLES = ("eot", "eom", "fim_pad", "fim_rep", "fim_sep")
_SPACE = "▁"  # llama.cpp's SentencePiece always writes a space so
_SPELLING = {"type": "Replace", "pattern": {"String": " "}, "content": _SPACE}
_STRIPS_AFTER_MARKERS = re.compile("(phi)(-?3)", re.IGNORECASE)  # llama.cpp goes by the model's name
_PHI3_TOKENS = {"<unk>", "<s>", "</s>", "<|endoftext|>"}  # and then needs these


def differences(chat: ChatFormat, is_for_chats: bool) -> Iterator[str]:
    """What llama.cpp would do otherwise with ordinary text. NFC changes none but text with separate accents."""
    tokenizer = chat.tokenizer
    steps = _steps(json.loads(tokenizer.backend_tokenizer.to_str()))
    for form in sorted({step["type"] for step in steps} & {*UNICODE_FORMS} - {"NFC"}):
        yield f"it does not apply the tokenizer's {form} normalization"
    added = list(tokenizer.added_tokens_decoder.values())
    prompt = chat.prompt_text(Conversation([ASKING, {"role": "assistant", "content": "a"}, ASKING]))
    in_use = "".join([prompt, chat.source] if is_for_chats else []) + "".join(user_tokens(tokenizer))
    for token in added:
        if (token.lstrip or (token.rstrip and not _is_phi3(added))) and (token.content in in_use or not token.special):
            yield f"it does not strip the whitespace beside {token.content}"
    if "first" in _space_schemes(steps) and _adds_space(steps, chat, is_for_chats) and is_for_chats:
        yield "it puts a space after each special token"
    for name in tokenizer.convert_ids_to_tokens(_other_stops(chat)[len(_STOP_ROLES) :]):
        yield f"it has no room for the stop token {name}"


def _steps(spec: dict[str, Any]) -> list[dict[str, Any]]:
    return pipeline_steps(spec["normalizer"]) + pipeline_steps(spec["pre_tokenizer"])


def add_tokenizer(writer: GGUFWriter, name: str, chat: ChatFormat, rows: int, is_for_chats: bool) -> None:
    tokenizer = chat.tokenizer
    spec = json.loads(tokenizer.backend_tokenizer.to_str())
    model, steps = spec["model"], _steps(spec)
    if model["type"] != "BPE":
        raise _not_reproducible(f"its {model['type']} model")
    if any(step["type"] == "NFC" for step in steps):
        log.info("llama.cpp applies no NFC normalization, so give it accents as part of their letters, as is usual")
    steps = [step for step in steps if step["type"] not in UNICODE_FORMS]
    by_id = {i: token for token, i in tokenizer.get_vocab().items()}
    tokens = [by_id.get(i, f"[PAD{i}]") for i in range(rows)]
    kinds = [TokenType.NORMAL if i in by_id else TokenType.UNUSED for i in range(rows)]
    added = {i: token for i, token in tokenizer.added_tokens_decoder.items() if i < rows}
    for i, token in added.items():
        if chat.segmenter.pattern.fullmatch(token.content):
            kinds[i] = TokenType.CONTROL
        elif not (model.get("byte_fallback") and token.content.replace(_SPACE, " ").isspace()):  # merges make those
            kinds[i] = TokenType.USER_DEFINED
    writer.add_name(f"{name} (Phi-3)" if _is_phi3(list(added.values())) else _STRIPS_AFTER_MARKERS.sub(r"\1 \2", name))
    if any(step["type"] == "ByteLevel" for step in steps):
        _add_byte_level(writer, model, steps)
    elif model.get("byte_fallback"):
        _add_sentencepiece(writer, model, steps, tokens, kinds)
        writer.add_add_space_prefix(_adds_space(steps, chat, is_for_chats))
    else:
        raise _not_reproducible("a vocabulary that is neither byte-level nor falls back to bytes")
    writer.add_token_list(tokens)
    writer.add_token_types(kinds)
    _add_roles(writer, chat)


def _is_phi3(added: list[Any]) -> bool:
    strips = {token.rstrip for token in added if token.content not in _PHI3_TOKENS}
    return {token.content for token in added} >= _PHI3_TOKENS and strips == {True}


def _space_schemes(steps: list[dict[str, Any]]) -> set[str]:
    return {step.get("prepend_scheme", "always") for step in steps if step["type"] in ("Prepend", "Metaspace")}


def _adds_space(steps: list[dict[str, Any]], chat: ChatFormat, is_for_chats: bool) -> bool:
    """llama.cpp puts one at a text's start and after every special token, or nowhere. Some want only the first."""
    if "first" not in _space_schemes(steps):
        return "always" in _space_schemes(steps)
    return not (is_for_chats and chat.segmenter.pattern.match(chat.prompt_text(Conversation([ASKING]))))


def _not_reproducible(setting: str) -> StagelmError:
    return StagelmError(
        f"llama.cpp cannot reproduce this tokenizer, because of {setting}. It would give the model other ids, so no "
        "GGUF was written. --format merged works with any tokenizer."
    )


def _add_byte_level(writer: GGUFWriter, model: dict[str, Any], steps: list[dict[str, Any]]) -> None:
    splits = []
    for step in steps:
        if step["type"] == "ByteLevel" and not step["add_prefix_space"]:
            if step["use_regex"]:
                splits.append("gpt-2")
        elif step["type"] == "Digits" and step["individual_digits"]:
            splits.append("digits")
        elif step["type"] == "Split" and "Regex" in step["pattern"] and step["behavior"] == _KEEPING[step["invert"]]:
            splits.append(step["pattern"]["Regex"])
        else:
            raise _not_reproducible(f"its step {printable(json.dumps(step), 200)}")
    name = _SPLITTERS.get(tuple(splits))
    if name is None:
        raise _not_reproducible(f"its way of splitting text, {splits}")
    if name == "llama-bpe" and not model.get("ignore_merges"):
        name = "smaug-bpe"  # the same, but a word that the vocabulary has whole goes through the merges too
    if name == "bloom":
        merged = (bytes_of(left + right).decode(errors="replace") for left, right in model["merges"])
        split = next((token for token in merged if not _UNSPLIT_BY_BLOOM.fullmatch(token)), None)
        if split:
            raise _not_reproducible(f"whitespace_only, which has made tokens such as {split!r}")
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(name)
    # llama.cpp refuses an empty list. No byte-level token holds these letters, so such a merge never applies.
    writer.add_token_merges([f"{left} {right}" for left, right in model["merges"]] or [f"{_SPACE} {_SPACE}"])


def _add_sentencepiece(
    writer: GGUFWriter, model: dict[str, Any], steps: list[dict[str, Any]], tokens: list[str], kinds: list[TokenType]
) -> None:
    """Renames tokens and sets their kinds in place."""
    for step in steps:
        # Gemma's, which finds no space left to split on.
        splits_on_spaces = step["type"] == "Split" and step["pattern"] == {"String": " "}
        is_known = step["type"] == "Prepend" or (step["type"] == "Metaspace" and not step["split"]) or step == _SPELLING
        if not (is_known or (splits_on_spaces and steps[0] == _SPELLING)):
            raise _not_reproducible(f"its step {printable(json.dumps(step), 200)}")
    if not steps:  # our hybrid tokenizer, in which a space is itself
        if _SPACE in tokens:
            raise _not_reproducible(f"its token {_SPACE}, which llama.cpp takes for a space")
        tokens[tokens.index(" ")] = _SPACE
    for i, token in enumerate(tokens):
        if not steps and len(token) == 1 and token.isascii():
            tokens[i] = f"<0x{ord(token):02X}>"
        if BYTE_TOKEN.fullmatch(tokens[i]):
            kinds[i] = TokenType.BYTE
    ranks = {left + right: rank for rank, (left, right) in reversed(list(enumerate(model["merges"])))}
    writer.add_tokenizer_model("llama")
    writer.add_tokenizer_pre("default")
    writer.add_token_scores([-float(ranks.get(token, len(model["merges"]))) for token in tokens])


def _other_stops(chat: ChatFormat) -> list[int]:
    return sorted(chat.stop_ids - {chat.tokenizer.eos_token_id}, key=lambda token: token != chat.end_id)


def _add_roles(writer: GGUFWriter, chat: ChatFormat) -> None:
    tokenizer, others = chat.tokenizer, _other_stops(chat)
    writer.add_array("tokenizer.ggml.eos_token_ids", sorted(chat.stop_ids))  # for Ollama's own engine
    ids: dict[str, Any] = {"bos": chat.text_start()[0], "eos": tokenizer.eos_token_id}
    ids |= {"unknown": tokenizer.unk_token_id, "padding": tokenizer.pad_token_id}
    for role, token in [*ids.items(), *zip(_STOP_ROLES, others, strict=False)]:
        if token is not None:
            writer.add_uint32(f"tokenizer.ggml.{role}_token_id", token)
    writer.add_add_bos_token(adds_bos(chat))
    writer.add_add_eos_token(False)


def adds_bos(chat: ChatFormat) -> bool:
    """In a chat llama.cpp trades the template's BOS for its own, so it must add one only if the template does."""
    return chat.starts_with_bos and chat.tokenizer.encode("")[:1] == [chat.tokenizer.bos_token_id]
