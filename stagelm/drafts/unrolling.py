"""Several steps of drafting from every position at once, on a prefix tree.

In the paper, position t at step k takes token t+1+k, and targets and masks are shifted for each step. Here a row is
named by the node of the token that it takes. A row then keeps its token, its rotary position (the node's depth less
one), its target and its loss weight through all steps, and what moves is the hidden state: from parent to child. So
nothing can cross from one example to another, and the target's distribution is needed once.
"""

from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
from torch import Tensor

from stagelm import hardware
from stagelm.attention import attend_visible
from stagelm.attention.visibility import ANY_DEPTH, Visibility
from stagelm.batch import Batch, block_width, bucket
from stagelm.drafts.network import Draft


class Rows:
    """The nodes that need an output: those with a label, and the ancestors that lead up to them within the steps.

    A GPU gets all nodes and a bucket of labels, and the keys of all steps from the start, so that its shapes stay few.
    All is worked out from the batch's arrays on the host.
    """

    def __init__(self, batch: Batch, steps: int) -> None:
        self.steps, self._device = steps, batch.tokens.device
        self.has_fixed_shapes = hardware.is_gpu(self._device)
        self._depths, self._ends = batch.on_host.positions.numpy(), batch.on_host.ends.numpy()
        parents, weights = np.arange(len(self._ends)), np.zeros(len(self._ends), np.float32)  # a root is its own parent
        for example, path in zip(batch.examples, batch.example_nodes, strict=True):
            parents[path[1:]] = path[:-1]
            weights[path[example.label_positions]] += 1
        nodes = labelled = np.flatnonzero(weights) if weights.any() else np.zeros(1, np.int64)
        weights = weights[labelled]
        if self.has_fixed_shapes:
            nodes = np.arange(len(parents))
            filler = 0, bucket(len(labelled)) - len(labelled)
            labelled, weights = np.pad(labelled, filler), np.pad(weights, filler)
        else:
            for _ in range(steps - 1):
                nodes = np.union1d(labelled, parents[nodes])
            nodes = np.pad(nodes, (0, -len(nodes) % block_width(int(self._depths.max()) + 1)), mode="edge")
        self._nodes, placed = nodes, partial(hardware.placed, device=self._device)
        self.nodes, self.node_parents = placed(nodes), placed(parents)
        self.parents = placed(np.searchsorted(nodes, parents[nodes]))  # wrong only where no label needs it
        self.labelled, self.label_nodes = placed(np.searchsorted(nodes, labelled)), placed(labelled)
        # [steps, labels]. The first token has no hidden state before it, so step k begins with token k + 1.
        self.weights = placed(weights * (self._depths[labelled] > np.arange(steps)[:, None]))

    def filler_steps(self, step: int) -> int:
        """How many later steps have their keys filled in, unseen, to keep the shapes fixed."""
        return self.steps - 1 - step if self.has_fixed_shapes else 0

    def visibility(self, step: int) -> Visibility:
        """The keys are each node's of step 0, and then each row's of every later step.

        A row sees step 0 up to where it began, and its own later steps. A root has no state, but must see something.
        """
        every, rows = np.arange(len(self._ends)), np.arange(len(self._nodes))
        seen_by = np.searchsorted(self._nodes, [every, np.where(self._depths > 0, self._ends, every + 1)])
        first = [*seen_by, self._depths + step, np.full_like(every, ANY_DEPTH)]
        later = [rows, rows + 1, np.zeros_like(rows), np.full_like(rows, ANY_DEPTH)]
        yet_to_come = np.zeros((4, len(rows) * self.filler_steps(step)), np.int64)
        return Visibility(self._depths[self._nodes], np.hstack([first, *[later] * step, yet_to_come]), self._device)


def unroll(draft: Draft, features: Tensor, embeddings: Tensor, batch: Batch, rows: Rows) -> Iterator[Tensor]:
    """For each step, what the head takes at the labelled nodes. The inputs have a row for each node."""
    layer, angles = draft.midlayer, draft.angles((batch.positions - 1).clamp(min=0))
    hidden = draft.fc(features[rows.node_parents]).float()
    inputs = layer.inputs(embeddings, hidden)
    first = layer.keys_and_values(inputs, angles)
    inputs, hidden, embeddings, angles = (x.index_select(0, rows.nodes) for x in (inputs, hidden, embeddings, angles))
    later: list[Tensor] = []  # for each row, the keys and values of its own steps from 1 on
    for step in range(rows.steps):
        if step:
            hidden, *later = (x.index_select(0, rows.parents) for x in (hidden, *later))
            inputs = layer.inputs(embeddings, hidden)
            later.append(layer.keys_and_values(inputs, angles))
        unseen = [first.detach()] * rows.filler_steps(step)
        queries, (keys, values) = layer.queries(inputs, angles), torch.cat([first, *later, *unseen]).unbind(1)
        with torch.autocast(queries.device.type, enabled=False):
            mixed = attend_visible(queries, keys, values, rows.visibility(step))
        hidden = layer.output(hidden, mixed.flatten(1))
        yield draft.norm(hidden.index_select(0, rows.labelled))
