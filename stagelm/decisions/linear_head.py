"""An encoder's readout: a row of weights for each label, which begins as a logistic regression on the frozen base."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from stagelm.batch import Ids
from stagelm.decisions.encoder_layout import EncoderLayout
from stagelm.decisions.layout import BaseLayout, DecisionExample
from stagelm.decisions.readout import Head, Readout

_PRIOR_VARIANCE = 4.0  # of a weight, for vectors of length 1; scikit-learn calls it C
_MOST_ITERATIONS = 200
_LOGITS_AT_ONCE = 1 << 21


class LinearHead(Readout):
    """With several labels to a row, each is a question of its own, whose options score 0 and the label's logit."""

    offsets: Tensor

    def __init__(self, layout: EncoderLayout, hidden_size: int) -> None:
        super().__init__(layout.readout, hidden_size)
        assert layout.table
        self.labels, self._multi_label = layout.table.keys, layout.columns.multi_label
        self._inherited = layout.inherited.keys if layout.inherited else ()
        self.weight = nn.Parameter(torch.zeros(len(self.labels), hidden_size))
        self.bias = nn.Parameter(torch.zeros(len(self.labels)))
        # The row of a new label is yet to be fitted.
        self.is_new = torch.tensor([label not in self._inherited for label in self.labels])
        self.register_buffer("offsets", _offsets(layout, self.is_new), persistent=False)

    def sharpening(self, rows_factor: float) -> float:
        """The prior holds new weights back less. The power was measured on Banking77, from 4 to 10 rows a class."""
        return rows_factor ** (1 / 3) if self.is_new.all() else 1.0

    def _take(self, stored: dict[str, Tensor]) -> None:
        earlier = {label: place for place, label in enumerate(self._inherited)}
        places = [earlier[label] for label in self.labels if label in earlier]
        state = self.state_dict() | {"temperature": stored["temperature"]}
        for name in ("weight", "bias"):
            state[name][~self.is_new] = stored[name][places]
        self.load_state_dict(state)

    def forward(self, hidden: Tensor, examples: Sequence[DecisionExample], nodes: Sequence[Ids], head: Head) -> Tensor:
        """`hidden` is [examples, size]."""
        with torch.autocast(hidden.device.type, enabled=False):
            logits = functional.linear(functional.normalize(hidden), self.weight.float(), self.bias.float())
        return self._as_questions(logits + self.offsets if self.training else logits)

    def deciding(self, hidden: Tensor, nodes: Sequence[Ids]) -> Tensor:
        return hidden

    def _as_questions(self, logits: Tensor) -> Tensor:
        return functional.pad(logits.reshape(-1, 1), (1, 0)) if self._multi_label else logits

    def probabilities(self, scores: Tensor, examples: Sequence[DecisionExample]) -> list[list[float]]:
        return (scores / self.temperature).cpu().double().softmax(-1).tolist()

    def targets(self, examples: Sequence[DecisionExample], width: int) -> tuple[Tensor, Tensor]:
        if not self._multi_label:
            return super().targets(examples, width)
        yes = torch.tensor([list(example.target or ()) for example in examples], dtype=torch.float32).flatten()
        return torch.stack([1 - yes, yes], 1), (yes >= 0.5).long()

    def _label_weights(self, examples: Sequence[DecisionExample]) -> Tensor:
        """[examples, labels]"""
        targets, _ = self.targets(examples, len(self.labels))
        return targets[:, 1].view(len(examples), -1) if self._multi_label else targets

    def fitted(self, hidden: Tensor, examples: Sequence[DecisionExample], weight: Tensor, bias: Tensor) -> list[Tensor]:
        """`weight` and `bias`, with the rows of new labels at their optimum. It is convex, so all ranks can agree."""
        size = max(_LOGITS_AT_ONCE // len(self.labels), 1)
        dtype = torch.float64 if len(examples) <= size else torch.float32
        features = functional.pad(functional.normalize(hidden.to(dtype)), (0, 1), value=1).split(size)
        chunks = (examples[start : start + size] for start in range(0, len(examples), size))
        targets = [self._label_weights(chunk).to_sparse() for chunk in chunks]
        rows, is_new = torch.cat([weight, bias[:, None]], 1).to(dtype), self.is_new
        new = torch.zeros_like(rows[is_new], requires_grad=True)
        optimizer = torch.optim.LBFGS(
            [new], max_iter=_MOST_ITERATIONS, tolerance_grad=1e-3, history_size=20, line_search_fn="strong_wolfe"
        )

        def loss_and_gradient() -> Tensor:
            rows[is_new] = new.detach()
            loss, gradient = new.detach().double().square().sum() / (2 * _PRIOR_VARIANCE), torch.zeros_like(rows)
            for part, sparse in zip(features, targets, strict=True):
                logits, wanted = part @ rows.T + self.offsets.cpu(), sparse.to_dense().to(dtype)
                if self._multi_label:
                    losses, given = functional.softplus(logits) - logits * wanted, logits.sigmoid()
                else:
                    logits = logits.log_softmax(-1)
                    losses, given = -logits * wanted, logits.exp()
                loss += losses.sum(-1).double().sum()
                gradient.addmm_((given - wanted).T, part)
            new.grad = gradient[is_new] + new.detach() / _PRIOR_VARIANCE
            return loss

        optimizer.step(loss_and_gradient)
        rows[is_new] = new.detach()
        return [rows[:, :-1].float(), rows[:, -1].float()]


def _offsets(layout: EncoderLayout, is_new: Tensor) -> Tensor:
    """For the logits in training (logit adjustment; Menon et al., 2021).

    Beside new labels, the rows of the old ones are a mere sample. The head is to take each as being as common as it
    was, but no more than the new ones are.
    """
    assert layout.table
    now, before = (
        torch.tensor([float(rows.get(label, 0)) for label in layout.table.keys])
        for rows in (layout.label_rows, layout.inherited_rows)
    )
    wanted = now.maximum(before.minimum(now[is_new].mean().nan_to_num()))
    return ((now + 1) / (wanted + 1)).log()


def readout_for(layout: BaseLayout, model: Any) -> Readout:
    if isinstance(layout, EncoderLayout):
        return LinearHead(layout, model.config.hidden_size)
    return Readout(layout.readout, model.get_output_embeddings().weight.shape[1])
