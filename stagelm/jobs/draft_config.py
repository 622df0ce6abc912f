"""`draft_config`: what an EAGLE-3 draft for some model would look like."""

import os
from pathlib import Path

from stagelm import files
from stagelm.buckets.mirror import local
from stagelm.drafts.config import derive
from stagelm.jobs.boundary import job
from stagelm.models.source import ModelSource


def draft_config(
    target: str | os.PathLike[str],
    *,
    output: str | os.PathLike[str],
    revision: str | None = None,
    template: str | None = None,
    base: str | None = None,
    trust_remote_code: bool = False,
) -> Path:
    """Write the config that `fit` would derive for a draft of `target`, and return `output`.

    The keys of `template`, a JSON file, are kept where the target does not decide.
    """
    output = files.output_path(output)
    with job():
        files.refuse_existing(output)
        source = ModelSource(os.fspath(local(target)), revision, "auto", trust_remote_code, local(base))
        files.write_json(output, derive(source.config(), template))
    return output
