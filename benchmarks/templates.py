"""Whether each chat template in DATA/templates teaches well-formed turns.

The judge shares no code with the masking. It knows the families' thought tags from a list.
The tokenizer has a token for each byte, and a special one for each marker in the template's text.
"""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks.harness import Setup, table
from stagelm import StagelmError
from stagelm.datamodules.tokens.encoder import Encoder
from stagelm.encoding.chat import ChatFormat
from stagelm.encoding.masking import Masking
from stagelm.encoding.training import train_hybrid
from stagelm.reading import shapes
from stagelm.reading.keys import Keys
from stagelm.reading.rows import Row

_MARKER = re.compile(
    r"<[|｜][\w▁\"]+[|｜]?>|<\w+\|>|<seed:[be]os>|<(?:start|end)_of_turn>|<sep>|<end_of_utterance>"
    r"|\[/?(?:INST|TOOL_\w+|AVAILABLE_TOOLS|SYSTEM_PROMPT|ARGS|CALL_ID)\]"
)
# The EOS of the families whose templates spell it out.
_EOS = ("<|END_OF_TURN_TOKEN|>", "<｜end▁of▁sentence｜>", "<|im_end|>", "<|eot_id|>", "<|return|>", "<seed:eos>")
_EOS += ("<|assistant_end|>", "<|end_of_text|>")
_OPENS = r"<think>|<seed:think>|<\|START_THINKING\|>|<\|channel>thought|<\|channel\|>analysis|reasoning steps:"
_CLOSES = (
    r"</think>|</seed:think>|<\|END_THINKING\|>|<channel\|>|<\|end\|>(?=<\|start\|>assistant)|\[BEGIN FINAL RESPONSE\]"
)
_TAG = re.compile(f"({_OPENS})|{_CLOSES}")

_ANSWER, _REASON, _RESULT = "Quebec City is the one.", "It lies on the river.", "14:05"
_ASK = {"role": "user", "content": "Which city?"}
_PLAIN = {"role": "assistant", "content": _ANSWER}
_CALL = {"role": "assistant", "content": "", "tool_calls": [{"name": "tide", "arguments": {"port": "Brest"}}]}
_PORT = {"type": "object", "properties": {"port": {"type": "string", "description": "A port"}}, "required": ["port"]}
_TOOLS = [{"name": "tide", "description": "High tide", "parameters": _PORT}]
_REASONED = _PLAIN | {"reasoning_content": _REASON}
_INLINE = _PLAIN | {"content": f"<think>\n{_REASON}\n</think>\n\n{_ANSWER}"}
_ROWS: list[dict[str, Any]] = [
    {"messages": [_ASK, _PLAIN]},
    {"messages": [{"role": "system", "content": "Be short."}, _ASK, _PLAIN, _ASK, _PLAIN]},
    {"messages": [_ASK, _REASONED, _ASK, _REASONED]},
    {"messages": [_ASK, _INLINE, _ASK, _INLINE]},
    {"messages": [_ASK, _CALL, {"role": "tool", "content": _RESULT}, _PLAIN], "tools": _TOOLS},
    {
        "messages": [_ASK, _CALL | {"reasoning_content": _REASON}, {"role": "tool", "content": _RESULT}, _REASONED],
        "tools": _TOOLS,
    },
]
_SWITCHES = [{}, *({"enable_thinking": on, "thinking": on} for on in (True, False))]


def _chat(template: str) -> ChatFormat:
    tokenizer = train_hybrid([], 300)
    tokenizer.add_special_tokens({"extra_special_tokens": sorted(set(_MARKER.findall(template)))})
    tokenizer.eos_token = next((token for token in _EOS if token in template), tokenizer.eos_token)
    tokenizer.chat_template = template
    return ChatFormat(tokenizer)


def turns(chat: ChatFormat) -> Iterator[tuple[dict[str, Any], str, str, str]]:
    """For each learned turn: its message, what the prompt has after the last text, what is learned, and the report."""
    for row in (row | {"chat_template_kwargs": switch} for switch in _SWITCHES for row in _ROWS):
        [encoded] = Encoder(chat, Masking(100_000)).encode([shapes.parse(Row(1, row), Keys())])
        spans = [(sequence.tokens, *span) for sequence in encoded.sequences for span in sequence.spans]
        answers = [message for message in row["messages"] if message["role"] == "assistant"]
        for message, (tokens, start, end) in zip(answers, spans, strict=bool(spans)):
            prompt, learned = (chat.tokenizer.decode(ids) for ids in (tokens[:start], tokens[start:end]))
            opening = re.split(f"{re.escape(_ASK['content'])}|{_RESULT}", prompt)[-1]
            yield message, opening, learned, " ".join(notice.cause for notice in encoded.notices)


def _fault(chat: ChatFormat, message: dict[str, Any], opening: str, learned: str, report: str) -> str | None:
    stops = "|".join(map(re.escape, chat.tokenizer.convert_ids_to_tokens(sorted(chat.stop_ids))))
    if [found.end() for found in re.finditer(stops, learned)] != [len(learned)]:
        return "it does not end on its one stop token"
    if _RESULT in learned or _ASK["content"] in learned:
        return "a question or a tool's result bears loss"
    turn, wanted = re.sub(r"^<\|end\|>", "", opening) + learned, "Brest" if "tool_calls" in message else _ANSWER
    tags = list(_TAG.finditer(turn))
    if "".join("(" if tag[1] else ")" for tag in tags) not in ("", "()", ")"):
        return "its thought is not opened and closed once"
    closed = tags[-1].start() if tags else -1
    if learned.count(wanted) != 1 or turn.index(wanted) < closed:
        return "its answer is missing, or inside the thought"
    if _REASON in str(message) and not (turn.index(_REASON) < closed if _REASON in learned else "reasoning" in report):
        return "its reasoning is outside the thought, or lost in silence"
    return None


def verdict(path: Path) -> tuple[str, str]:
    try:
        chat = _chat(path.read_text(encoding="utf-8"))
    except StagelmError as error:
        return "refused", str(error)
    faults = [(_fault(chat, *turn), turn) for turn in turns(chat)]
    wrong = [f"{fault}: {turn[1:3]!r}" for fault, turn in faults if fault]
    return ("wrong", wrong[0]) if wrong else ("right", "") if faults else ("refused", "every row is skipped")


def run(setup: Setup) -> str:
    verdicts = {path.name: verdict(path) for path in sorted((setup.data / "templates").glob("*.jinja"))}
    counts = [sum(kind == verdict for verdict, _ in verdicts.values()) for kind in ("right", "refused", "wrong")]
    causes = [f"{name}: {kind}: {cause}" for name, (kind, cause) in verdicts.items() if cause]
    return "\n".join([table(["Templates", "Right", "Refused", "Wrong"], [[len(verdicts), *counts]]), "", *causes])
