"""The sdaa backend. Programs reach it through `anyzero.get_accelerator()`."""
