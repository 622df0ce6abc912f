"""The model that a fine-tune began as, without a second copy of its weights wherever that can be avoided."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

from lightning.pytorch import Trainer

from stagelm import ranks
from stagelm.batch import Example
from stagelm.errors import StagelmError
from stagelm.lightning_modules.base import BaseModule
from stagelm.models import Pretrained
from stagelm.models.dtypes import Frozen
from stagelm.models.fingerprints import described
from stagelm.models.scoring import Scorer, evaluating, load_scorer, score_examples, without_lora
from stagelm.models.source import ModelSource
from stagelm.preferences.reference import ReferenceLogProbs
from stagelm.training import trainers


class Reference:
    """Before the first step it is the module itself, and under a new adapter the module without that.

    Only for rows that are new to any other trained run is it loaded beside the module, for as long as they are scored.
    """

    def __init__(self, module: BaseModule, backbone: Pretrained, score: Scorer) -> None:
        """`score` gives the module's log-probs, and is among its `root_methods`."""
        self._module, self._backbone, self._score, self._name = module, backbone, score, backbone.base
        self.log_probs = ReferenceLogProbs()
        self.is_the_module = True  # until that takes a step, or loads weights

    @cached_property
    def record(self) -> dict[str, Any]:
        """For `stagelm.json`. `is_base` tells whether it is what the result's adapter sits on."""
        backbone = self._backbone
        return backbone.result_record.get("reference") or {
            "name": self._name,
            "revision": backbone.revision,
            "fingerprint": ranks.on_first(lambda: backbone.source.fingerprint().text),
            "is_base": bool(backbone.lora_rank) and not backbone.source.lora_folder,
        }

    def prepare(self, trainer: Trainer, examples: Callable[[], Iterable[Example]]) -> None:
        """All ranks call this together."""
        data = trainers.data_of(trainer)
        assert data
        config = self._module.causal_lm.config.get_text_config().to_dict()
        numbers = [str(trainer.precision), self._frozen(trainer).name, self._backbone.media_options]
        shape = {name: value for name, value in config.items() if not name.startswith("_") and name != "dtype"}
        model = [self.record["fingerprint"], repr(sorted(shape.items())), *numbers]
        self.log_probs.fill(examples, partial(self._score_examples, trainer), data.cache_dir, model)

    def _score_examples(self, trainer: Trainer, examples: Iterator[Example]) -> Iterator[tuple[Example, float]]:
        module, is_base = self._module, self.record["is_base"]
        is_at_hand = is_base or (self.is_the_module and not self._backbone.result_record)
        scorer = self._score if is_at_hand else self._loaded(trainer)
        lora = without_lora(module.causal_lm) if is_base else nullcontext()
        with evaluating(module), lora, trainer.precision_plugin.forward_context():
            yield from score_examples(scorer, examples, module.device, "The reference model")

    def _loaded(self, trainer: Trainer) -> Scorer:
        backbone, record = self._backbone, self.record
        try:
            source = ModelSource(self._name, record["revision"], backbone.backbone_adapter, backbone.trust_remote_code)
            differences = source.fingerprint().differences(record["fingerprint"])
        except StagelmError as error:
            raise StagelmError(f"The run's reference is needed. Point at it with --model.base PATH. {error}") from error
        if differences:
            raise StagelmError(
                f"The run's reference had {described(differences)} than {self._name} has now. If you still have the "
                "earlier one, point at it with --model.base PATH."
            )
        source.adapter.media_options = backbone.adapter.media_options
        return load_scorer(source, self._module.device, self._frozen(trainer))

    def _frozen(self, trainer: Trainer) -> Frozen:
        frozen = trainers.frozen(trainer, self._backbone.dtype)
        return frozen if self._backbone.lora_rank else replace(frozen, in_bf16=False, in_float16=False)
