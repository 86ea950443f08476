"""The hardware abstraction layer: all that a backend implements, and all that it may import."""
