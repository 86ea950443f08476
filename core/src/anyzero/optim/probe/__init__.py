"""Learning how an unknown optimizer behaves, from trial steps of a copy of it."""
