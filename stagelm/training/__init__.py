"""What modules, datamodules and callbacks share, since they never import one another."""
