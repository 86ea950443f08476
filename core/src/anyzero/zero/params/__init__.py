"""The flat buffers that hold the weights, and the parameters that view them."""
