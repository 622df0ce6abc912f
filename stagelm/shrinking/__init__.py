"""Smaller stock models, cut out of a trained one."""
