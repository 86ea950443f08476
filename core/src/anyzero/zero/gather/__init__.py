"""Unsharding each unit just before forward or backward needs it, and resharding it after."""
