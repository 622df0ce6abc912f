"""Check the device at hand, and measure it. Nothing here needs a network or any data."""
