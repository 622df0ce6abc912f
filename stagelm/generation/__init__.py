"""Generate text with a trained model."""

from stagelm.generation.generator import Generator, Response
from stagelm.generation.sampling import Sampling
from stagelm.generation.served import ServedModel

__all__ = ["Generator", "Response", "Sampling", "ServedModel"]
