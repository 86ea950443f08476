"""Importing the checkpoints that DeepSpeed wrote."""
