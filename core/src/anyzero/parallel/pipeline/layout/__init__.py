"""Decide which stage has each module of a model that was not written for a pipeline."""
