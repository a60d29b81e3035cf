"""The one gate between a model and its capabilities. Start at `gate.py`."""
