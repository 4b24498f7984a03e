"""Records, the readers that make them, and the shards that store them."""
