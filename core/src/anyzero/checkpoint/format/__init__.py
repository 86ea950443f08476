"""The stored format, as docs/checkpoint-format.md specifies it: writing it and reading it."""
