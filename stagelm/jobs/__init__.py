"""Whole jobs as functions. `stagelm` has each of them under the name of its command."""
