"""The engine, `initialize`, monitors and activation checkpointing."""
