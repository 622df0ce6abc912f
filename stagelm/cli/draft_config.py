"""`stagelm draft-config`."""

from argparse import Namespace
from pathlib import Path

from stagelm import files
from stagelm.drafts.config import derive
from stagelm.errors import StagelmError
from stagelm.models.source import ModelSource


def run(arguments: Namespace) -> None:
    output = Path(arguments.output)
    if output.exists():
        raise StagelmError(f"--output {output} exists already. Choose a new path, or remove it.")
    target = ModelSource(arguments.target, arguments.revision, "auto", arguments.trust_remote_code, arguments.base)
    files.write_json(output, derive(target.config(), arguments.template))
    print(output)
