"""What everything needs: errors, limits, digests, progress, and the store."""
