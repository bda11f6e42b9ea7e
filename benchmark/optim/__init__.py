"""The loops that fit a patch and train a model, with their losses and fast paths."""
