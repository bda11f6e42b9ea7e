"""The readers: from any path that a user may give, to a dataset."""
