"""A model's weights alone, from whichever kind of file has them, for `init_inference`."""
