"""What a user can name and set: suites, specs, options and registries."""
