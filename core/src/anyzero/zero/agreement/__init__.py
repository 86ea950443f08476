"""How ranks that take different paths still make the same collective calls."""
