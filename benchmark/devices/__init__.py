"""Where tensors live: the device and its precision, and plugins on a GPU."""
