"""From detections to figures, and the records that keep them."""
