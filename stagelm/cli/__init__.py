"""The `stagelm` command. A command's module, and PyTorch with it, is imported only once the command is known."""

import os
import sys
from importlib import import_module

from stagelm.cli.arguments import TRAINER_COMMANDS, build_parser
from stagelm.cli.terminal import explain, is_speaker, set_up_logging
from stagelm.errors import StagelmError


def main(argv: list[str] | None = None) -> None:
    argv = sys.argv[1:] if argv is None else argv
    try:
        if argv and argv[0] in TRAINER_COMMANDS:
            set_up_logging()
            import_module("stagelm.cli.trainer").run(argv)
        else:
            arguments = build_parser().parse_args(argv or ["--help"])
            set_up_logging()
            import_module(f"stagelm.cli.{arguments.command}").run(arguments)
        sys.stdout.flush()
    except BrokenPipeError:  # as after `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
    except (StagelmError, OSError) as error:
        if is_speaker():
            print(explain(error), file=sys.stderr)
        sys.exit(1)
    except KeyboardInterrupt:
        sys.exit(130)
