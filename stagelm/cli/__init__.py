"""The `stagelm` command: flags in, text out. PyTorch is imported only once the command is known."""

import gc
import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from importlib import import_module

from stagelm.cli.arguments import ACCEPT, TRUST, evaluation_help, parse
from stagelm.cli.terminal import explain, is_local_rank_zero, set_up_logging, use_utf8
from stagelm.errors import as_mistake


@contextmanager
def _as_asked(argv: list[str]) -> Iterator[None]:
    from stagelm import user_code

    accepting = import_module("stagelm.models").accept_changes() if ACCEPT in argv else nullcontext()
    sys.path.append(os.curdir)  # last, so that a setting can name the user's classes but shadow nothing
    with user_code.guarded() as guard, accepting:
        if TRUST not in argv:
            guard.watch_working_directory()
        yield


def main(argv: list[str] | None = None) -> None:
    argv, began = sys.argv[1:] if argv is None else argv, time.monotonic()
    if argv[:1] in (["test"], ["validate"]) and {"-h", "--help"} & set(argv):
        print(evaluation_help(argv[0]), end="")
        return
    try:
        arguments = parse(argv or ["--help"])
        use_utf8()
        set_up_logging()
        gc.disable()  # each full collection would walk through all of PyTorch's and Transformers' objects
        from stagelm.cli import commands

        command = commands.load(argv[0])
        gc.freeze()
        gc.enable()
        with _as_asked(argv):
            if arguments.pop("command", None):
                arguments.pop(ACCEPT.lstrip("-"), None)
                command(**arguments)
            else:
                command(argv[0], arguments["config"], argv, time.monotonic() - began)
        sys.stdout.flush()
    except BrokenPipeError:  # as after `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
    except Exception as error:
        if not as_mistake(error):
            raise
        if is_local_rank_zero():
            print(explain(error), file=sys.stderr)
        sys.exit(1)
    except KeyboardInterrupt:
        sys.exit(130)
