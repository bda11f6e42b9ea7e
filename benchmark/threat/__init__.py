"""The threat model: where a patch goes, how it is pasted, and what can be printed."""
