"""What a model generated while it learned, and what a custom generate function needs."""

from stagelm.rollouts.episodes import Generate
from stagelm.rollouts.sample import Sample, read_samples, write_samples

__all__ = ["Generate", "Sample", "read_samples", "write_samples"]
