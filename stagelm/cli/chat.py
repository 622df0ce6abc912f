"""`stagelm chat`."""

import contextlib
import logging
import sys
from collections.abc import Iterator
from typing import Any

from stagelm.cli.draft_report import DraftReport
from stagelm.cli.generate import CUT_NOTICE, Answerer
from stagelm.cli.terminal import show
from stagelm.errors import BadRowError, StagelmError
from stagelm.generation.served import is_served
from stagelm.jobs.boundary import job
from stagelm.reading.conversation import Conversation, Message

log = logging.getLogger(__name__)


@job()
def run(history: bool | None = None, **options: Any) -> None:
    if is_served(options["run"]):
        raise StagelmError("chat takes a local model. To ask a served one, use stagelm generate with --prompt.")
    answerer = Answerer(**options)
    generator = answerer.generator
    keeps_history = not generator.raw and (generator.multi_turn if history is None else history)
    memory = "/reset forgets the conversation" if keeps_history else "Each prompt stands alone, as in training"
    log.info(f"Type a prompt. {memory}; Ctrl-D or /exit ends.")
    messages: list[Message] = []
    for index, line in enumerate(_typed_lines()):
        if line == "/reset":
            messages = []
            continue
        asked = [*messages, {"role": "user", "content": line}]
        prompt = Conversation(asked) if messages else line
        text, cut, report = "", False, DraftReport()
        try:
            with report.timing() as latest:
                for response in generator.stream(
                    prompt, answerer.sampling, answerer.max_new_tokens, index, answerer.stop
                ):
                    show(response.text[len(text) :], end="")
                    text, cut, latest[:] = response.text, response.prompt_cut, [response]
        except KeyboardInterrupt:  # ends this answer only
            pass
        except BadRowError as error:
            log.warning(f"Could not answer: {error}")
            continue
        show("")
        report.log()
        if cut:
            log.warning(f"({CUT_NOTICE})")
        if keeps_history:
            messages = [*asked, {"role": "assistant", "content": text}]


def _typed_lines() -> Iterator[str]:
    interactive = sys.stdin.isatty() and sys.stdout.isatty()
    if interactive:
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401 - importing it gives input() line editing
    with contextlib.suppress(EOFError):
        for line in iter(lambda: input("> " if interactive else ""), "/exit"):
            if line.strip():
                yield line
    if interactive:
        print()
