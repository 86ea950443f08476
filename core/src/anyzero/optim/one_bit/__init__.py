"""What an engine needs to run the 1-bit optimizers. Their rule is in `rules/one_bit.py`."""
