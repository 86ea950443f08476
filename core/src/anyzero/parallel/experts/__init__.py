"""Expert parallelism: each rank keeps some of a layer's experts, and tokens are sent to them."""
