"""Running a grid, here or on a cluster. Only this package sees test data."""
