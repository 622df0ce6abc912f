"""The `stagelm` command. A command's module, and PyTorch with it, is imported only once the command is known."""

import gc
import os
import sys
from importlib import import_module

from stagelm.cli.arguments import TRAINER_COMMANDS, build_parser, evaluation_help
from stagelm.cli.terminal import explain, is_local_rank_zero, set_up_logging
from stagelm.errors import StagelmError, is_out_of_memory


def main(argv: list[str] | None = None) -> None:
    argv = sys.argv[1:] if argv is None else argv
    if argv[:1] in (["test"], ["validate"]) and {"-h", "--help"} & set(argv):
        print(evaluation_help(argv[0]), end="")
        return
    arguments = None if argv and argv[0] in TRAINER_COMMANDS else build_parser().parse_args(argv or ["--help"])
    try:
        set_up_logging()
        gc.disable()  # each full collection would walk through all of PyTorch's and Transformers' objects
        command = import_module(f"stagelm.cli.{arguments.command.replace('-', '_') if arguments else 'trainer'}")
        user_code = import_module("stagelm.user_code")
        gc.freeze()
        gc.enable()
        sys.path.append(os.curdir)  # last, so that a setting can name the user's own classes but shadow nothing
        with user_code.guarded():
            command.run(arguments or argv)
        sys.stdout.flush()
    except BrokenPipeError:  # as after `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
    except Exception as error:
        if not (isinstance(error, StagelmError | OSError) or is_out_of_memory(error)):
            raise
        if is_local_rank_zero():
            print(explain(error), file=sys.stderr)
        sys.exit(1)
    except KeyboardInterrupt:
        sys.exit(130)
