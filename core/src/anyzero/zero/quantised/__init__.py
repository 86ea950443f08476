"""All that ZeRO knows of the libraries that quantise a frozen model."""
