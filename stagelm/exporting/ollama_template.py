"""A chat template in Go's syntax, which is the only one that Ollama reads.

It walks the values of a conversation. `$after` holds the kind of the last one, which chooses the text before the next.
All text of the Jinja template stands in string literals, so none of it can act in the template or in the Modelfile.
"""

import re
from collections import defaultdict
from importlib import resources

from stagelm.exporting.template_parts import TemplateParts

_TAG = re.compile(r"[\w<>|/\[\] ]+")  # Ollama looks for these outside of literals

Lines = list[str]


def literal(text: str) -> str:
    """In Go, and all in printable ASCII."""

    def escaped(letter: str) -> str:
        is_plain = " " <= letter <= "~" and letter not in '"\\'
        code = ord(letter)
        return letter if is_plain else r"\n" if code == 10 else rf"\x{code:02x}" if code < 128 else rf"\U{code:08x}"

    return f'"{"".join(map(escaped, text))}"'


def _act(*actions: str) -> Lines:
    return ["{{- " + " }}{{ ".join(actions) + " }}"]


def _block(opening: str, lines: Lines, otherwise: Lines | None = None) -> Lines:
    second = [*_act("else"), *(f"  {line}" for line in otherwise)] if otherwise else []
    return [*_act(opening), *(f"  {line}" for line in lines), *second, *_act("end")]


def _object(members: str, first_keys: str) -> Lines:
    """Sets `$json`. Ollama forgets the order of an object's keys. Most often the required ones came first."""
    add = _act('$json = print $json $comma (json $key) ":" (json $value)', '$comma = ","')
    each = f"range $key, $value := {members}"
    is_first = _act("$first := false", f"range {first_keys}", "if eq . $key", "$first = true", "end", "end")
    return [
        *_act('$json := ""', '$comma := ""'),
        *_block(f"range $wanted := {first_keys}", _block(each, _block("if eq $key $wanted", add))),
        *_block(each, is_first + _block("if not $first", add)),
        *_act('$json = print "{" $json "}"'),
    ]


class GoTemplate:
    def __init__(self, parts: TemplateParts, without_start: str) -> None:
        """`without_start` is what Ollama adds by itself: the BOS token, or nothing."""
        self._parts, self._style, self._without_start = parts, parts.style, without_start

    def text(self) -> str:
        style = self._style
        lines = self._call_tag() + _act('$after := "start"', '$tools := ""', '$recent := ""', "$question := -1")
        lines += _act("if .Tools", '$tools = "tools "', "end") if style.tools else []
        lines += _act("range $i, $_ := .Messages", 'if eq .Role "user"', "$question = $i", "end", "end")
        lines += self._tools("first") + self._system("first") + self._tools("after_system")
        # To fit its context, Ollama drops one message after another, and so may begin in the middle of an exchange.
        greeting = ' (and (eq .Role "assistant") (not .ToolCalls) (ne $after "assistant"))' * style.greets
        shown = _act('if eq .Role "user"', "$asked = true", "end") + _block(f"if or $asked{greeting}", self._message())
        lines += _act("$asked := false") + _block("range $i, $_ := .Messages", shown)
        lines += _act('$recent = ""') + _block('if ne $after "assistant"', self._text_before("end"))
        return resources.files(__package__).joinpath("ollama_functions.tmpl").read_text(encoding="ascii") + "\n".join(
            lines
        )

    def _call_tag(self) -> Lines:
        """Never run. Ollama reads from it how a call begins in an answer.

        Reasoning is not declared so, since Ollama would then hold back a JSON schema until it had seen a thought.
        """
        tag = self._parts.call_tag()
        shown = [f"{{{{- if .ToolCalls }}}}{tag if _TAG.fullmatch(tag) else ''}{{{{ end }}}}"]
        return _block("if false", _block("range .Messages", shown)) if self._style.calls else []

    def _text_before(self, kind: str) -> Lines:
        """Where the Jinja template has none, it calls a template that does not exist, whose name is then the error."""
        states = defaultdict(list)
        for place, text in self._parts.texts.items():
            if place.before == kind:
                written = text.removeprefix(self._without_start) if place.after == "start" else text
                states[written].append(literal("tools " * place.has_tools + "recent " * place.is_recent + place.after))
        lines, refusal = list[str](), f'template "This chat template has no place for {kind} here" .'
        for text, own in states.items():
            lines += _act(f"{'else ' * bool(lines)}if eq (print $tools $recent $after) {' '.join(own)}", literal(text))
        return lines + _act("else", refusal, "end") if lines else _act(refusal)

    def _value(self, kind: str, value: str, function: str = "") -> Lines:
        function = function or "trimmed" * (kind in self._parts.trimmed)
        return self._text_before(kind) + _act(
            f'template "{function}" {value}' if function else value, f'$after = "{kind}"'
        )

    def _system(self, place: str) -> Lines:
        return _block("if $.System", self._value("system", "$.System")) if self._style.system == place else []

    def _tools(self, place: str) -> Lines:
        if self._style.tools != place:
            return []
        lines = _act("$schema := .Function.Parameters") + _object("$schema.Properties", "$schema.Required")
        lines += _act('$json = printf `{"type":%s,"properties":%s` (json $schema.Type) $json')
        lines += _act("with $schema.Required", '$json = printf `%s,"required":%s` $json (json .)', "end")
        function = '`{"name":%s,"description":%s,"parameters":%s}}` (json .Function.Name) (json .Function.Description)'
        lines += _act(f"$json = printf {function} $json")
        lines += _act('$json = printf `{"type":"function","function":%s}` $json') * self._style.shows_tool_types
        indent = literal(" " * (self._style.tool_indent or 0))
        return _block("range $.Tools", lines + self._value("tool", f"(print {indent} $json)", "spaced"))

    def _message(self) -> Lines:
        style, last = self._style, self._system("last")
        before_question = self._tools("last") + (_block("if eq (len (slice $.Messages $i)) 1", last) if last else [])
        lines = _block("if eq $i $question", before_question) if before_question else []
        lines += _act("if gt $i $question", '$recent = "recent "', "end")
        if style.reasoning:
            is_shown = ".Thinking" if style.reasoning == "all" else "and .Thinking $recent"
            lines += _block(f"if {is_shown}", self._value("reasoning", ".Thinking"))
        result = self._value("result", *(("(json .Content)", "spaced") if style.quotes_results else (".Content",)))
        result = style.with_id(result, self._value("result_id", ".ToolCallID"))
        # A last message of the assistant's is continued, and so begins as an answer would.
        continued = self._value("assistant", ".Content")
        prefill = _act('$recent = ""') + self._text_before("end") + _act(".Content", '$after = "assistant"')
        answer = _block("if eq (len (slice $.Messages $i)) 1", prefill, continued)
        lines += _block('if eq .Role "user"', self._value("user", ".Content")) + _block('if eq .Role "tool"', result)
        return lines + _block('if eq .Role "assistant"', _block("if .ToolCalls", self._calls(), answer))

    def _calls(self) -> Lines:
        style = self._style
        call = self._value("name", ".Function.Name") + _act("$called := .Function", "$required := 0")
        is_called = ["range $.Tools", "if eq .Function.Name $called.Name", "$required = .Function.Parameters.Required"]
        call += _act(*is_called, "end", "end") if style.tools else []
        arguments = _object("$called.Arguments", "$required") + self._value("arguments", "$json", "spaced")
        call += style.with_id(arguments, self._value("call_id", ".ID"))
        remark = _block("if .Content", self._value("remark", ".Content")) * style.shows_remarks
        return remark + _block("range .ToolCalls", call) if style.calls else self._text_before("name")
