"""How an engine runs the 1-bit optimizers, whose arithmetic is in `classes/one_bit.py`."""
