"""The losses, each of one pair or, for KTO, of one answer. They are defined as TRL has them.

So IPO, like SimPO and ORPO, takes the mean over an answer's tokens, which its paper leaves open.
"""

from torch import Tensor
from torch.nn.functional import logsigmoid


def logistic(logits: Tensor, smoothing: float) -> Tensor:
    """For DPO and SimPO. `smoothing` is the share of pairs that are taken to be labelled the wrong way round."""
    return -(1 - smoothing) * logsigmoid(logits) - smoothing * logsigmoid(-logits)


def ipo(margins: Tensor, beta: float) -> Tensor:
    return (margins - 1 / (2 * beta)) ** 2


def odds_ratio(chosen: Tensor, rejected: Tensor) -> Tensor:
    """ORPO's term beside the supervised one, from the mean log-probs."""
    return -logsigmoid(_log_odds(chosen) - _log_odds(rejected))


def _log_odds(log_probs: Tensor) -> Tensor:
    return log_probs - (-log_probs.clamp(max=-1e-12).expm1()).log()  # finite even for an answer that is certain


def kto(rewards: Tensor, signs: Tensor, baseline: float) -> Tensor:
    """`signs` is 1 for a chosen answer, and -1 for a rejected one."""
    return 1 - (signs * (rewards - baseline)).sigmoid()
