"""The ways in which an optimizer can be stepped on shards."""
