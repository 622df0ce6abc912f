"""Records in, answers out, with a finished run."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from stagelm import progress
from stagelm.buckets.mirror import local
from stagelm.decisions.abstention import Abstention, HeldOut, outcomes_of
from stagelm.decisions.inference import Answers, LoadedDecider
from stagelm.decisions.layout import EncodedRecord
from stagelm.decisions.promise import Promise
from stagelm.decisions.reader import read_rows
from stagelm.decisions.records import with_media_names
from stagelm.errors import BadRowError, StagelmError, printable
from stagelm.models.placement import DeviceMap, MaxMemory, Spread
from stagelm.models.source import Model, ModelSource
from stagelm.reading.in_memory import frame_rows
from stagelm.reading.rows import Notice, batched
from stagelm.reading.sources import Source, as_entries, find_sources
from stagelm.reading.twins import prompt_key

Records = Sequence[str | Mapping[str, Any]]

_BATCH_SIZE = 32


class Predictor:
    """A trained `Decider`, ready to answer.

    Args:
        run: A `Run` or its folder, an export of it, or a `Decider` as it stands now.
        device: By default it is CUDA if there is one, else the CPU.
        prefix_cache: Keep the keys and values of a state or question that recurs, if the backbone allows it.
        trust_remote_code: Run the Python code that comes with the base.
        base: Where the base is now, if it has been moved apart from the run.
        device_map: Spreads the model: auto, balanced, balanced_low_0, sequential, or a device for each module.
        max_memory: What each device may hold of the weights, as in {0: "20GiB", "cpu": "60GiB"}. The rest is on disk.
    """

    def __init__(
        self,
        run: Model,
        device: str | None = None,
        prefix_cache: bool = True,
        trust_remote_code: bool = False,
        base: str | Path | None = None,
        device_map: DeviceMap = None,
        max_memory: MaxMemory = None,
    ) -> None:
        source = ModelSource.named(Path(local(run)) if isinstance(run, str) else run, trust_remote_code, base)
        self.decider = LoadedDecider(source, device, Spread.of(device, device_map, max_memory), "auto", prefix_cache)

    def decide(
        self,
        records: Records,
        batch_size: int = 32,
        min_confidence: float | None = None,
        max_error: float | None = None,
    ) -> list[Answers]:
        """For each record, its answers by question id. Each says whether the record is `out_of_scope`.

        A record is a dict as in the training data, with media relative to the working directory. For a model that
        was trained on a table it may be the text alone. With `min_confidence`, an answer that is less sure abstains.
        With `max_error`, so many abstain that at most that share of the others is wrong.
        """
        if isinstance(records, str | Mapping):
            raise TypeError("decide takes a list of records. Put a single record in a list.")
        if hasattr(records, "iterrows"):
            records = frame_rows(records)
        kept, encoded = None if max_error is None else self.promise(max_error), []
        for number, record in enumerate(records):
            try:
                encoded.append(self.decider.encode(dict(record) if isinstance(record, Mapping) else record, Path()))
            except BadRowError as error:
                raise StagelmError(f"records[{number}]: {error}") from error
        return self.decider.answer(encoded, batch_size, min_confidence, kept)

    def promise(self, max_error: float) -> Promise:
        """How it would keep to `max_error`. If it cannot, the `StagelmError` says why."""
        return self.decider.abstention.promise(max_error)

    def calibrate(self, rows: Any, encoding: str | None = None, seen: Collection[int] = ()) -> None:
        """Go by these in place of the run's held-out rows, for `max_error` and for what is out of scope.

        Args:
            rows: Files or rows with labels, like those that it will meet. It must not have been trained on them.
            encoding: For files that are not UTF-8 and have no byte-order mark.
            seen: The keys of the texts that it was trained on. Their rows are left out.
        """
        decider, by_text = self.decider, dict[int, EncodedRecord]()
        for entry in as_entries(rows, "calibration"):
            for source in find_sources(entry, "--calibration", decider.layout.columns, encoding):
                by_text |= {prompt_key(with_media_names(r.text, r.media)): r for r in self._labelled(source)}
        records = [record for key, record in by_text.items() if key not in seen]
        clusters, outcomes = decider.abstention.clusters, []
        for batch in batched(progress.shown(records, "Calibrating"), _BATCH_SIZE):
            outcomes += [(outcome, 1.0) for outcome in outcomes_of(decider.read(batch, _BATCH_SIZE), clusters)]
        decider.abstention = Abstention(clusters, HeldOut.of(outcomes))

    def _labelled(self, source: Source) -> Iterator[EncodedRecord]:
        """A bad row stops it, since the promise would not cover rows of that kind."""
        for read in read_rows(source, lambda read: self.decider.encode(read.fields, source.path.parent, labelled=True)):
            if not isinstance(read, Notice):
                yield read
            elif read.action == "skipped":
                raise StagelmError(printable(f"{source.path}:{read.line}: {read.cause}"))
