"""Learning what an unknown optimizer needs, from the operators that its step runs."""
