"""Saving a worker's variables and settings, and loading them in another. Start at `keeper.py`."""
