"""The methods that need no training, one to a file. Start with `draft_model.py`."""
