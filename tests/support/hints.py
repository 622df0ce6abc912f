"""Follow a refusal's hint as a user would: by pasting its flags."""

import re
import shlex

from support.command import stagelm
from support.data import read_jsonl


def hints_in(outcome):
    return [shlex.split(line) for line in re.findall(r"^  (--data\..*)$", outcome.refused().err, re.MULTILINE)]


def with_hint(*argv, cwd, number=0):
    """The command is refused. Returns its outcome with that hint's flags."""
    return stagelm(*argv, *hints_in(stagelm(*argv, cwd=cwd))[number], cwd=cwd).ok()


def texts_and_labels(outcome):
    return [(row["text"], row["label"]) for row in read_jsonl(outcome.ok().out)]
