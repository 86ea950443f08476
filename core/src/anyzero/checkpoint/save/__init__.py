"""Saving: capture the state, write it, and remove what it replaces."""
