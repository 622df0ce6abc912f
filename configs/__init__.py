"""Recipes, for `stagelm fit --config NAME`."""
