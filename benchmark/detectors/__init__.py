"""The detector contract, and the detectors that come with patchbench."""
