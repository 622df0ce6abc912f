"""Answer typed questions about a state, with a trained `Decider`."""

from stagelm.decisions.predictor import Predictor

__all__ = ["Predictor"]
