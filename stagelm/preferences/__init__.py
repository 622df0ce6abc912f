"""Learning from chosen and rejected answers: their batch, the losses, and the reference model's log-probs."""
