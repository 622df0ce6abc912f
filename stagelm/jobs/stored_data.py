"""The data that a run was trained on, as its datamodule reads it."""

from collections.abc import Iterator
from copy import deepcopy
from pathlib import Path

from lightning.pytorch import LightningModule
from transformers import TokenizersBackend

from stagelm import migrations, user_code
from stagelm.datamodules import DecisionData, PreferenceData, PromptData, SupervisedData
from stagelm.datamodules.base import StagedDataModule
from stagelm.errors import StagelmError
from stagelm.jobs.stored_classes import built_in_module, check_reach
from stagelm.models import folders
from stagelm.reading.keys import OF_A_STAGE, SETTINGS, Keys
from stagelm.reading.sources import Source
from stagelm.runs import reach
from stagelm.runs.classes import arguments_for
from stagelm.runs.config import section
from stagelm.runs.run import Run

UNREADABLE = (StagelmError, AttributeError, LookupError, TypeError)  # a run's config may hold anything


def datamodule_of(run: Run) -> StagedDataModule:
    """Ours for the run's kind of module. A user's subclass is not imported for this."""
    module, settings = built_in_module(folders.read_record(run.model).get("module")), section(run.config, "data")
    with user_code.guarded() as guard:
        for setting in () if guard.trusts_all else reach.reaching(run.config):
            if setting[0].startswith("data."):
                check_reach(run, setting)
    others = (PreferenceData, PromptData, DecisionData)
    kind = next((kind for kind in others if module and kind.batch_type is module.batch_type), SupervisedData)
    if not Path(settings.get("cache_dir") or "").is_dir():  # one of another machine's is not made here
        settings["cache_dir"] = None
    data = kind(**arguments_for(kind, settings))
    migrations.keep_reading(record.reader if (record := run.record()) else migrations.READER, data)
    return data


def training_keys(run: Run) -> Keys:
    """Those by which its last stage was read."""
    record = run.record()
    last = record.settings.stages[-1] if record and record.settings.stages else {}
    shared = section(record.settings.values, "data") if record else {}
    return Keys.named(**{name: last.get(name) if name in OF_A_STAGE else shared.get(name) for name in SETTINGS})


def training_files(run: Run) -> Iterator[Source]:
    """Those that its config names, and that its result shows it to have trained on. A changed one is an error."""
    data, used = datamodule_of(run), folders.read_record(run.model)["data"]
    names = {file["sha256"]: file["name"] for file in used if file["use"] == "train"}
    sources = {source for stage in data.stage_files for source in stage.sources(stage.entries, "train")}
    checksums = {source: source.sha256() for source in sources}
    yield from (source for source in sources if checksums[source] in names)
    changed = [name for checksum, name in names.items() if checksum not in checksums.values()]
    if changed:
        raise StagelmError(f"{', '.join(changed)} has changed since")


class WithTokenizer(LightningModule):
    """All that a datamodule needs of a module, to say which rows it holds out."""

    def __init__(self, tokenizer: TokenizersBackend) -> None:
        super().__init__()
        self.tokenizer = deepcopy(tokenizer)
