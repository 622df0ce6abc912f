"""Data and runs at any URL of fsspec's. All other code works on their copies in the cache."""
