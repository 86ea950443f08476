"""Keep a stage-3 model's weights whole while it generates, as far as memory allows."""
