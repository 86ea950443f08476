"""anyzero's backend for Intel Gaudi."""
