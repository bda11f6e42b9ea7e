"""Shape completion: cover a mask with every square that is close to it."""

import numpy as np
from scipy import ndimage

_SIDES = (8, 12, 16, 24, 32, 48, 64)  # In the segmenter's pixels.
_AGREEMENT, _DECAY, _TRIES = 0.9, 0.7, 15
_GAP = 5


def completed(mask: np.ndarray) -> np.ndarray:
    """The mask and its squares. Each cluster of marks is taken for a patch of its own."""
    clusters, _ = ndimage.label(ndimage.maximum_filter(mask, _GAP))
    result, margin = mask.copy(), max(_SIDES)
    for number, (rows, columns) in enumerate(ndimage.find_objects(clusters), 1):
        # A square that is mostly outside its cluster never comes close, so only this is searched.
        reach = min(margin, max(rows.stop - rows.start, columns.stop - columns.start, _SIDES[0]))
        near = tuple(slice(max(0, s.start - reach), s.stop + reach) for s in (rows, columns))
        result[near] |= _squares(mask[near] & (clusters[near] == number))
    return result


def _squares(mask: np.ndarray) -> np.ndarray:
    """All squares within a Hamming distance of the mask, which is widened until there is one."""
    sums = np.pad(mask.cumsum(0).cumsum(1), ((1, 0), (1, 0)))
    agreements = {}
    for side in (side for side in _SIDES if side <= min(mask.shape)):
        inside = (
            sums[side:, side:] + sums[:-side, :-side] - sums[side:, :-side] - sums[:-side, side:]
        )
        distance = (side**2 - inside) + (sums[-1, -1] - inside)
        agreements[side] = 1 - distance / side**2
    best = max((agreement.max() for agreement in agreements.values()), default=0)
    bars = (_AGREEMENT * _DECAY**attempt for attempt in range(_TRIES))
    bar, covered = next((bar for bar in bars if best > bar), np.inf), np.zeros_like(mask)
    for side, agreement in agreements.items():
        for top, left in np.argwhere(agreement > bar).tolist():
            covered[top : top + side, left : left + side] = True
    return covered
