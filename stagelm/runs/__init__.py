"""A run: its folder, its config, and the settings by which a command tells whether it may go on with it."""
