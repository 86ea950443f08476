"""Schedules as data: the order of each rank's work, and what that order costs."""
