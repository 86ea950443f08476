"""The version, where modules inside the package can import it without importing the package."""

__version__ = "0.1.0+src"
