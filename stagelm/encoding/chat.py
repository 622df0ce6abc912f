"""Prompts and answers from any chat template, found by rendering it rather than by reading it.

A turn's prompt is what inference would give the model: the messages before it, with the generation prompt. Its
answer is what the template adds once the turn is there, up to the end token. The two are tokenised apart, so no
merge can cross the boundary.
"""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from os.path import commonprefix

from transformers import TokenizersBackend

from stagelm.encoding import long_texts, storage
from stagelm.encoding.rendering import ANSWER, ANSWERING, ASKING, QUESTION, Renderer, probe_call, probe_tools
from stagelm.encoding.segments import Place, Segmenter
from stagelm.encoding.templates import source_of
from stagelm.encoding.thoughts import THINK, find_thought, shared_start
from stagelm.errors import BadRowError
from stagelm.reading.conversation import Conversation, Message


class ChatFormat:
    """A tokenizer's template, and what probing it has shown. Conversations must have passed through `guard`."""

    def __init__(self, tokenizer: TokenizersBackend, placeholder: Callable[[str], str] | None = None) -> None:
        self.tokenizer, self.source = tokenizer, source_of(tokenizer.chat_template)
        self._renderer = Renderer(tokenizer, placeholder)
        self.render = self._renderer.render
        prompt, whole = self.prompt_text(Conversation([ASKING])), self.render(Conversation([ASKING, ANSWERING]))
        self._markers = self._find_markers(prompt + whole.rpartition(ANSWER)[2])
        self.segmenter = Segmenter(tokenizer, self._markers)
        self.starts_with_bos = bool(tokenizer.bos_token) and prompt.startswith(str(tokenizer.bos_token))
        self.thought = find_thought(self._renderer, self.source)
        known_tags = dict.fromkeys([THINK, self.thought.tags])
        self._inline_tags = [tuple(map(self.segmenter.guard, tags)) for tags in known_tags]
        before_thought = prompt[: self.thought.in_prompt(prompt)[1]]
        self._probe_end(before_thought.rpartition(QUESTION)[2], whole.rpartition(ANSWER)[2])
        opened = whole[shared_start(before_thought, whole) :].rpartition(ANSWER)[0]
        self._before_content = "" if QUESTION in opened else opened
        self._probe_tools()
        self.shows_system = self._renderer.shows({"role": "system", "content": ANSWER}, ASKING)
        self.end_id = self._last_id(self.end)
        self.stop_ids = {self.end_id, self._last_id(self.call_end), int(tokenizer.eos_token_id)}

    def _find_markers(self, framing: str) -> set[str]:
        """The tokens that only the template may write. Some tokenizers do not call their role markers special."""
        added = self.tokenizer.added_tokens_decoder.values()
        framed = {t.content for t in added if t.content in framing and t.content.strip() and "think" not in t.content}
        named = set(map(str, self.tokenizer.special_tokens_map.values()))
        for_text = {token for token in storage.user_tokens(self.tokenizer) if token not in self.source} - named
        return ({t.content for t in added if t.special} - for_text) | framed

    def _probe_end(self, after_question: str, after_answer: str) -> None:
        """A turn ends with EOS, unless only the last turn has one. Otherwise it ends as a user's turn does."""
        find = self.segmenter.pattern.findall
        in_history = self._renderer.attempt(ASKING, ANSWERING, ASKING, prompt=True).rpartition(ANSWER)[2]
        eos, after_every_answer = str(self.tokenizer.eos_token), find(commonprefix([after_answer, in_history]))
        likeliest = [token for token in (eos, *find(after_question)[:1]) if token in after_every_answer]
        ends = likeliest or find(after_answer)
        self.end = ends[0] if ends else eos
        self._after_end = {False: after_answer.partition(self.end)[2] if ends else after_answer}
        with_tools = self._renderer.attempt(ASKING, ANSWERING, tools=probe_tools()).rpartition(ANSWER)[2]
        self._after_end[True] = with_tools.partition(self.end)[2] if ends else with_tools
        closer = (likeliest or find(in_history) or [self.end])[0]  # as gpt-oss does, a template may end it anew
        self._end_in_history = "".join(in_history.partition(closer)[:2]) if ends else eos
        self.answer_header = after_question.rpartition(self.end)[2].lstrip() or after_question

    def _probe_tools(self) -> None:
        shows, result = self._renderer.shows, {"role": "tool", "content": ANSWER, "tool_call_id": "call00001"}
        self.shows_tools = shows(ASKING, tools=probe_tools(ANSWER))
        self.shows_calls = shows(ASKING, probe_call(ANSWER))
        self.shows_results = shows(ASKING, probe_call("f"), result | {"name": "f"})
        # A call may end with a token of its own, but one that stands between two calls ends no turn.
        once, twice = (self._renderer.attempt(ASKING, probe_call(*[ANSWER] * n), tools=probe_tools()) for n in (1, 2))
        after_call = once.rpartition(ANSWER)[2].removesuffix(self._after_end[True]).rstrip()
        ends_apart = ANSWER in once and self.end not in after_call and self.segmenter.ends_with_marker(after_call)
        last = self.segmenter.pattern.findall(after_call)[-1] if ends_apart else self.end
        self.call_end = last if twice.partition(ANSWER)[2].count(last) < 2 else self.end

    def _last_id(self, text: str) -> int:
        return self.segmenter.encode([(text, Place.START)])[0][-1]

    @cached_property
    def segmenter_as_written(self) -> Segmenter:
        """It leaves out the tokenizer's normalization."""
        return Segmenter(self.tokenizer, self._markers, normalizes=False)

    def guard(self, conversation: Conversation) -> Conversation:
        """Make sure that markers in the conversation's text stay text."""
        guard, kwargs = self.segmenter.guard, conversation.template_kwargs
        return Conversation(
            guard(conversation.messages), guard(conversation.tools), guard(kwargs), guard(conversation.passage)
        )

    def prompt_text(self, conversation: Conversation) -> str:
        return self.render(conversation, generation_prompt=True)

    def answer_text(self, conversation: Conversation, prompt: str) -> str:
        """What the model must write after `prompt` for the conversation's last message, end token included."""
        reasoning, text = self.reasoning_and_text(conversation.messages[-1])
        if reasoning is None:
            answer = self._plain_answer(conversation, prompt)
        else:
            answer = self._reasoned_answer(conversation, prompt, reasoning, text)
        answer = answer.removesuffix(self._after_end[conversation.tools is not None])
        if self.end not in answer and answer.rstrip().endswith(self.call_end):
            return answer.rstrip()
        return answer.partition(self.end)[0] + self.end

    def reasoning_and_text(self, message: Message) -> tuple[str | None, str]:
        """Reasoning has a field of its own, or opens the content. Its opening tag is often left to the prompt."""
        reasoning, content = message.get("reasoning_content"), message["content"]
        for opener, closer in self._inline_tags:
            if closer in content:
                inline, _, text = content.lstrip().partition(closer)
                if inline.startswith(opener) or (opener not in inline and closer == self._inline_tags[0][1]):
                    return "\n".join(filter(None, [reasoning, inline.removeprefix(opener).strip()])), text.lstrip()
        return reasoning, content

    def _plain_answer(self, conversation: Conversation, prompt: str) -> str:
        """For a message without reasoning. A thought that the prompt opens is closed at once."""
        whole, (state, length) = self.render(conversation), self.thought.in_prompt(prompt)
        if state == "open" and conversation.messages[-1]["content"].lstrip().startswith(self._inline_tags[0][0]):
            raise BadRowError("one of its answers opens a thought, and never closes it")
        if whole.startswith(prompt):
            answer = whole[len(prompt) :]
            is_left_open = state == "open" and self.thought.is_named and self.thought.closer not in answer
            return self.thought.closing(prompt) + answer if is_left_open else answer
        answer = whole[length if whole.startswith(prompt[:length]) else self._answer_start(conversation, whole) :]
        if state == "unopened":
            return answer
        answer = self.thought.without_empty(answer).removeprefix(self.answer_header)
        return self.thought.closing(prompt) + answer if state == "open" else answer

    def _reasoned_answer(self, conversation: Conversation, prompt: str, reasoning: str, text: str) -> str:
        """As the template shows it, if it can. Otherwise the reasoning is put into the thought, if there is one."""
        message, state = conversation.messages[-1], self.thought.in_prompt(prompt)[0]
        bare = {key: value for key, value in message.items() if key != "reasoning_content"} | {"content": text}
        is_inline, forms = text != message["content"], []
        if state != "closed" and (not is_inline or self._inline_tags == [THINK]):
            forms.append(message)
        if state != "closed" and is_inline and reasoning:
            forms.append(bare | {"reasoning_content": reasoning})
        for form in forms:
            whole = self.render(conversation.with_last(form))
            answer = whole[len(prompt) :]
            has_one_thought = answer.count(self.thought.closer) <= 1 + text.count(self.thought.closer)
            is_opened_twice = state == "open" and answer.lstrip().startswith(self.thought.opener)
            if whole.startswith(prompt) and holds(answer, reasoning) and has_one_thought and not is_opened_twice:
                return answer
        answer = self._plain_answer(conversation.with_last(bare), prompt)
        if state == "closed" or not reasoning:
            return answer
        if state == "open":
            return reasoning + answer
        may_think = conversation.messages[-2]["role"] == "user" and all(tag in self.source for tag in self.thought.tags)
        thought = self.thought.around(reasoning) if may_think else ""
        return self.thought.filled(answer, reasoning) or thought + answer

    def _answer_start(self, conversation: Conversation, whole: str) -> int:
        """For templates that word a prompt anew once it is answered, as by moving the system prompt."""
        stand_ins = (conversation.with_last({"role": "assistant", "content": text}) for text in (ANSWER, QUESTION))
        start = min(shared_start(whole, self.render(stand_in)) for stand_in in stand_ins)
        lead = self._before_content
        return start - next(n for n in range(len(lead), -1, -1) if whole.endswith(lead[:n], 0, start))

    def between_answers(self, messages: list[Message]) -> list[int]:
        """What the template puts after an answer's end token to show these messages, and to ask for the next."""
        messages = self.guard(Conversation(messages)).messages
        self.check_tool_use(messages)
        text = self._renderer.attempt(ASKING, ANSWERING, *messages, prompt=True).partition(ANSWER)[2]
        if text:
            text = text.removeprefix(self._end_in_history)
        else:  # some templates take a tool's result only after a call
            call = probe_call(messages[0].get("name", "tool"))
            call["tool_calls"][0]["function"]["arguments"] = {"a": ANSWER}
            after_call = self.prompt_text(Conversation([ASKING, call, *messages])).partition(ANSWER)[2]
            text = after_call.partition(self.call_end)[2]
        return self.segmenter.encode([(text, Place.AFTER_MARKER)])[0]

    def check_tool_use(self, messages: list[Message]) -> None:
        """Refuse calls and results that the template would leave out."""
        if not self.shows_calls and any("tool_calls" in message for message in messages):
            raise cannot_show("its tool calls")
        if not self.shows_results and any(message["role"] == "tool" for message in messages):
            raise cannot_show("its tool results")

    def answer_place(self, prompt: str) -> Place:
        return Place.AFTER_MARKER if self.segmenter.ends_with_marker(prompt) else Place.WITHIN_TEXT

    def prompt_ids(self, conversation: Conversation) -> list[int]:
        return self.segmenter.encode([(self.prompt_text(conversation), Place.START)])[0]

    def drop_turns(self, conversation: Conversation, room: int) -> Conversation:
        """Drop the oldest exchanges until the prompt fits `room` tokens, or until only the last is left."""
        starts = conversation.exchange_starts()
        first = bisect_left(starts[:-1], True, key=lambda i: len(self.prompt_ids(conversation.since(i))) <= room)
        return conversation.since(starts[first])

    def shortened(self, conversation: Conversation, tokens: int) -> tuple[Conversation, int]:
        """Before it is tokenised, a very long prompt loses its middle, and an answer its end. With what was lost."""
        messages, lost = list(conversation.messages), 0
        for i, message in enumerate(conversation.messages):
            text = message["content"]
            if len(text) > long_texts.LONG and "parts" not in message:
                kept = self.segmenter.shortened(text, tokens, keeps_end=False)
                if message["role"] != "assistant":
                    kept += self.segmenter.shortened(text[len(kept) :], tokens, keeps_end=True)
                messages[i], lost = message | {"content": kept}, lost + len(text) - len(kept)
        return replace(conversation, messages=messages) if lost else conversation, lost

    def text_ids(self, text: str) -> list[int]:
        """The beginning of a plain document, without the template."""
        first, later = (self.segmenter.plain(place) for place in (Place.START, Place.WITHIN_TEXT))
        return self.text_start() + long_texts.encoded(text, first, later)

    def text_start(self) -> list[int]:
        """What precedes a plain document, so that its first token can be predicted too."""
        bos = self.tokenizer.bos_token_id
        return [self.tokenizer.eos_token_id if bos is None else bos]


def holds(rendered: str, text: str) -> bool:
    """Whether a template has shown all of a text, though it may have changed its white space."""
    return text in rendered or "".join(text.split()) in "".join(rendered.split())


def cannot_show(part: str) -> BadRowError:
    remedy = "set chat_template to one that can, such as chatml or plain"
    return BadRowError(f"the chat template cannot show {part}; {remedy}")
