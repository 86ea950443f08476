"""`zero.Init`, which shards a model while it is being built."""
