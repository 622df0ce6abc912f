"""Reward and generate functions that were written for slime, run as they are and without it."""
