"""Users' code: imported, watched, probed, and kept to the contracts."""
