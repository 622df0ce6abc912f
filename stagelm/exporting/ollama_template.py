"""A chat template in Go's syntax, which is the only one that Ollama reads.

A built-in template has a counterpart in `ollama_turns.tmpl`. Any other becomes a walk over the values of a
conversation, in which `$after` holds the kind of the last value, and chooses the text before the next.
All text of the Jinja template stands in string literals, so none of it can act in the template or in the Modelfile.
"""

import json
import re
from collections import defaultdict
from importlib import resources

import jinja2

from stagelm.encoding.chat import ChatFormat
from stagelm.encoding.rendering import ASKING
from stagelm.exporting.template_parts import Style, TemplateParts

_TAG = re.compile(r"[\w<>|/\[\] ]+")  # Ollama looks for these outside of literals
_IS_LAST = "if eq (len (slice $.Messages $i)) 1"

Lines = list[str]


def from_built_in(chat: ChatFormat, added_by_ollama: str) -> str:
    """The markers are the variables that the Jinja template sets. Ollama adds the BOS token by itself, or nothing."""
    markers = vars(jinja2.Template(chat.source).make_module({"messages": [ASKING]} | chat.tokenizer.special_tokens_map))
    lines = [_comment("What opens each role's message, what closes it, and what ends an answer.")]
    for name, text in {**markers["opens"], "close": markers["close"], "end": markers["end"]}.items():
        lines += _act(f"${name} := {_literal(text)}")
    start = str(markers["start"]).removeprefix(added_by_ollama)
    if start:
        lines += _act(_literal(start))
    turns = _file("turns").replace("ARGUMENTS_AS_JSON", "\n        ".join(_arguments_as_json()))
    return "\n\n".join(["\n".join(lines), turns, "\n".join(_define_tool(Style())), _file("spaced")])


def with_default_system(template: str, system: str) -> str:
    [default] = _act(f"$default := or $.System {_literal(system)}")
    return default + "\n" + re.sub(r"\$?\.System\b", "$default", template)


class GoTemplate:
    """For any template that `TemplateParts` explains."""

    def __init__(self, parts: TemplateParts, added_by_ollama: str) -> None:
        self._parts, self._style, self._added_by_ollama = parts, parts.style, added_by_ollama

    def text(self) -> str:
        lines = self._conversation()
        if self._style.tools:
            lines += _define_tool(self._style)
        text = "\n".join(lines)
        return "\n\n".join([text, *(_file(name) for name in ("trimmed", "spaced") if f'template "{name}"' in text)])

    def _conversation(self) -> Lines:
        lines = self._call_tag() + _act('$after := "start"', '$tools := ""', '$recent := ""', "$question := -1")
        if self._style.tools:
            lines += _act("if .Tools", '$tools = "tools "', "end")
        lines += _act("range $i, $_ := .Messages", 'if eq .Role "user"', "$question = $i", "end", "end")
        lines += self._tools("first") + self._system("first") + self._tools("after_system")
        # To fit its context, Ollama drops one message after another, and so may begin in the middle of an exchange.
        is_shown = "$asked"
        if self._style.greets:
            is_shown = 'or $asked (and (eq .Role "assistant") (not .ToolCalls) (ne $after "assistant"))'
        message = _act('if eq .Role "user"', "$asked = true", "end") + _block(f"if {is_shown}", self._message())
        lines += _act("$asked := false") + _block("range $i, $_ := .Messages", message)
        return lines + _act('$recent = ""') + _block('if ne $after "assistant"', self._text_before("end"))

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
                written = text.removeprefix(self._added_by_ollama) if place.after == "start" else text
                tools, recent = "tools " if place.has_tools else "", "recent " if place.is_recent else ""
                states[written].append(_literal(tools + recent + place.after))
        lines, refusal = list[str](), f'template "This chat template has no place for {kind} here" .'
        for text, names in states.items():
            keyword = "else if" if lines else "if"
            lines += _act(f"{keyword} eq (print $tools $recent $after) {' '.join(names)}", _literal(text))
        return lines + _act("else", refusal, "end") if lines else _act(refusal)

    def _value(self, kind: str, value: str, function: str | None = None) -> Lines:
        if function or kind in self._parts.trimmed:
            value = f'template "{function or "trimmed"}" {value}'
        return self._text_before(kind) + _act(value, f'$after = "{kind}"')

    def _system(self, place: str) -> Lines:
        return _block("if $.System", self._value("system", "$.System")) if self._style.system == place else []

    def _tools(self, place: str) -> Lines:
        return _block("range $.Tools", self._value("tool", ".", "tool")) if self._style.tools == place else []

    def _message(self) -> Lines:
        style = self._style
        before_question = self._tools("last") + _block(_IS_LAST, self._system("last"))
        lines = _block("if eq $i $question", before_question)
        lines += _act("if gt $i $question", '$recent = "recent "', "end")
        if style.reasoning:
            is_shown = ".Thinking" if style.reasoning == "all" else "and .Thinking $recent"
            lines += _block(f"if {is_shown}", self._value("reasoning", ".Thinking"))
        result = self._value("result", ".Content")
        if style.quotes_results:
            result = self._value("result", "(json .Content)", "spaced")
        result = style.with_id(result, self._value("result_id", ".ToolCallID"))
        # A last message of the assistant's is continued, and so begins as an answer would.
        prefill = _act('$recent = ""') + self._text_before("end") + _act(".Content", '$after = "assistant"')
        answer = _block(_IS_LAST, prefill, self._value("assistant", ".Content"))
        lines += _block('if eq .Role "user"', self._value("user", ".Content")) + _block('if eq .Role "tool"', result)
        return lines + _block('if eq .Role "assistant"', _block("if .ToolCalls", self._calls(), answer))

    def _calls(self) -> Lines:
        style = self._style
        if not style.calls:
            return self._text_before("name")
        arguments = _arguments_as_json(style.tools is not None) + self._value("arguments", "$json", "spaced")
        call = self._value("name", ".Function.Name") + style.with_id(arguments, self._value("call_id", ".ID"))
        content = self._value("content", ".Content") if style.shows_content_with_calls else []
        return _block("if .Content", content) + _block("range .ToolCalls", call)


def _define_tool(style: Style) -> Lines:
    lines = _act("$schema := .Function.Parameters") + _object_as_json("$schema.Properties", "$schema.Required")
    lines += _act('$json = printf `{"type":%s,"properties":%s` (json $schema.Type) $json')
    lines += _act("with $schema.Required", '$json = printf `%s,"required":%s` $json (json .)', "end")
    lines += _act('$about := printf `"name":%s,"description":%s` (json .Function.Name) (json .Function.Description)')
    lines += _act('$json = printf `{%s,"parameters":%s}}` $about $json')
    if style.shows_tool_types:
        lines += _act('$json = printf `{"type":"function","function":%s}` $json')
    if style.tool_indent:
        lines += _act(f"$json = print {_literal(' ' * style.tool_indent)} $json")
    lines += _act('template "spaced" $json')
    return [_comment("A tool as JSON."), *_block('define "tool"', lines)]


def _arguments_as_json(has_tools: bool = True) -> Lines:
    """Sets `$json`, for a call. A template that names `.Tools` tells Ollama that the model takes tools."""
    lines = _act("$called := .Function", "$required := 0")
    if has_tools:
        required = _act("if eq .Function.Name $called.Name", "$required = .Function.Parameters.Required", "end")
        lines += _block("range $.Tools", required)
    return lines + _object_as_json("$called.Arguments", "$required")


def _object_as_json(members: str, required: str) -> Lines:
    """Sets `$json`."""
    add = '$json = print $json $comma (json $key) ":" (json $value)', '$comma = ","'
    each = f"range $key, $value := {members}"
    is_optional = _act("$optional := true", f"range {required}", "if eq . $key", "$optional = false", "end", "end")
    return [
        _comment("Ollama forgets the order of keys. Most often the required ones came first."),
        *_act('$json := ""', '$comma := ""'),
        *_block(f"range $name := {required}", _block(each, _act("if eq $key $name", *add, "end"))),
        *_block(each, is_optional + _act("if $optional", *add, "end")),
        *_act('$json = print "{" $json "}"'),
    ]


def _file(name: str) -> str:
    return resources.files(__package__).joinpath(f"ollama_{name}.tmpl").read_text(encoding="ascii").rstrip()


def _literal(text: str) -> str:
    """In Go, and all in printable ASCII. Three quotes in a row, which would end the template, cannot come of it."""

    def escaped(letter: str) -> str:
        if letter in '"\\\n':
            return json.dumps(letter)[1:-1]
        return letter if " " <= letter <= "~" else rf"\U{ord(letter):08x}"

    return f'"{"".join(map(escaped, text))}"'


def _comment(text: str) -> str:
    return "{{- /* " + text + " */}}"


def _act(*actions: str) -> Lines:
    return ["{{- " + " }}{{ ".join(actions) + " }}"]


def _block(opening: str, lines: Lines, otherwise: Lines | None = None) -> Lines:
    """Nothing, if it would be empty."""
    second = [*_act("else"), *(f"  {line}" for line in otherwise)] if otherwise else []
    return [*_act(opening), *(f"  {line}" for line in lines), *second, *_act("end")] if lines else []
