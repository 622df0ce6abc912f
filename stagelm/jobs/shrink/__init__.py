"""`shrink`: the smallest model that scores nearly as well as a run."""

import logging
import os
import time
from contextlib import ExitStack
from datetime import timedelta
from pathlib import Path

from filelock import FileLock, Timeout

from stagelm import files
from stagelm.datamodules.stages import DataSetting
from stagelm.decisions.encoder_layout import EncoderLayout
from stagelm.errors import StagelmError, at_least
from stagelm.jobs.boundary import job, use_threads
from stagelm.jobs.budget import as_seconds
from stagelm.jobs.shrink import results
from stagelm.jobs.shrink.classifiers import ClassifierTeaching
from stagelm.jobs.shrink.language_models import LanguageTeaching
from stagelm.jobs.shrink.results import Candidate
from stagelm.jobs.shrink.rows import Rows, refuse_too_little_time, trained_again
from stagelm.jobs.shrink.search import Search
from stagelm.models.source import ModelSource
from stagelm.runs.run import Run

log = logging.getLogger(__name__)


class ShrunkRun(Run):
    """The run of the smallest model that held."""

    @property
    def candidates(self) -> list[Candidate]:
        """As `candidates.json`: the size, speed and score of the original, and of each model that was tried."""
        return results.read(self.path)

    @property
    def summary(self) -> str:
        """The table that the command prints."""
        return results.summary(self.candidates)


@job()
def shrink(
    run: str | os.PathLike[str],
    *,
    output: str | os.PathLike[str],
    max_drop: float = 0.01,
    budget: str | float | timedelta = "20m",
    unlabelled: DataSetting = None,
    valid: DataSetting = None,
    threads: int | None = None,
    base: str | None = None,
    trust_remote_code: bool = False,
) -> ShrunkRun:
    """Find the smallest model that scores nearly as well as a run, or go on with that search.

    If none does, the `StagelmError` has the table of those that were tried.

    Args:
        run: The finished run of a classifier, or of a language model that has learned from answers.
        output: A new folder, which becomes a run. It also gets `candidates.json` and `report.html`.
        max_drop: How much worse the task's score may be. 0.01 is one point.
        budget: Such as 90s, 10m or 1h30m; or a number of seconds.
        unlabelled: More texts or prompts, which the run labels for the smaller models.
        valid: Labelled rows to choose on, in place of the run's held-out ones.
        threads: CPU threads.
        base: For an adapter: where its base is now, if the two have been moved apart.
        trust_remote_code: Run the code that comes with the run or its base.
    """
    end = time.monotonic() + as_seconds(budget)
    at_least(0, max_drop=max_drop)
    use_threads(threads)
    original, folder = Run(run), files.output_path(output).resolve()
    teacher = ModelSource.named(original.path, trust_remote_code, base)
    _refuse_other_kinds(teacher)
    if max_drop >= 1:
        raise StagelmError(f"max_drop is {max_drop:g}, but one point is 0.01.")
    rows = Rows.of(original, teacher, valid, unlabelled)
    trains_again = valid is None and rows.must_be_split_anew
    if not trains_again:
        rows.check(original)
    elif not (folder / "candidates").exists():
        refuse_too_little_time(original, end - time.monotonic())
    with ExitStack() as undo:
        keys = [row.key for row in (*rows.held_out, *rows.unlabelled)]
        _claim(folder, files.digest([teacher.record.get("checksums"), max_drop, keys]), undo)
        if Run(folder, must_exist=False).finished:
            log.info(f"The search in {output} has finished. To search again, set another --output.")
            return ShrunkRun(output)
        source, name = original, "the run"
        if trains_again:
            source, name = (
                trained_again(original, teacher, rows, folder / "candidates/teacher"),
                "the run trained again",
            )
            teacher = ModelSource.named(source.path, trust_remote_code)
            rows = Rows.of(source, teacher, None, unlabelled)
            rows.check(original)
        kind = ClassifierTeaching if "decider" in teacher.record else LanguageTeaching
        teaching = kind(source, teacher, rows.trained, rows.unlabelled, valid, folder / "candidates")
        Search(teacher, teaching, rows.held_out, folder, max_drop, end).run(name, f"Shrinking {original}")
    return ShrunkRun(output)


def _refuse_other_kinds(teacher: ModelSource) -> None:
    record = teacher.record
    is_a_classifier = record.get("decider", {}).get("readout") == EncoderLayout.readout
    if not (is_a_classifier or record.get("module") in ("LoraLM", "TinyLM")) or teacher.adapter.media_types:
        raise StagelmError(
            f"shrink takes a run of the recipe classifier, or of a text model that has learned as with lora or tiny. "
            f"{teacher} is neither."
        )


def _claim(folder: Path, key: str, undo: ExitStack) -> None:
    """A search goes on in its own folder."""
    mark = folder / "candidates" / key
    if not mark.exists():
        files.refuse_existing(folder, may_be_an_empty_folder=True)
        mark.parent.mkdir(parents=True)
    try:
        undo.enter_context(FileLock(mark.with_name(".lock"), timeout=0))
    except Timeout:
        raise StagelmError(f"Another process is searching in {folder}. Stop it, or set another --output.") from None
    mark.touch()
