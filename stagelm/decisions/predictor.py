"""Records in, answers out, with a finished run."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from stagelm.decisions.inference import Answers, LoadedDecider
from stagelm.errors import BadRowError, StagelmError
from stagelm.models.placement import DeviceMap, MaxMemory, Spread
from stagelm.models.source import Model, ModelSource
from stagelm.reading.in_memory import frame_rows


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
        source = ModelSource.named(Path(run) if isinstance(run, str) else run, trust_remote_code, base)
        self.decider = LoadedDecider(source, device, Spread.of(device, device_map, max_memory), "auto", prefix_cache)

    def decide(
        self, records: Sequence[str | Mapping[str, Any]], batch_size: int = 32, min_confidence: float | None = None
    ) -> list[Answers]:
        """For each record, its answers by question id.

        A record is a dict as in the training data, with media relative to the working directory. For a model that
        was trained on a table it may be the text alone. With `min_confidence`, an answer that is less sure abstains.
        """
        if isinstance(records, str | Mapping):
            raise TypeError("decide takes a list of records. Put a single record in a list.")
        if hasattr(records, "iterrows"):
            records = frame_rows(records)
        encoded = []
        for number, record in enumerate(records):
            try:
                encoded.append(self.decider.encode(dict(record) if isinstance(record, Mapping) else record, Path()))
            except BadRowError as error:
                raise StagelmError(f"records[{number}]: {error}") from error
        return self.decider.answer(encoded, batch_size, min_confidence)
