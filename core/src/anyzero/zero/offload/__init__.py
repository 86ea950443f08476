"""Host memory and files as places for shards, and the moving between them."""
