"""What will be sharded and how, worked out without any weights."""
