"""Shape completion: cover each cluster of marks with the square that is closest to it.

The authors know their patches' few sizes, and keep every such square within a Hamming distance.
Ours come in any size and are turned, where that would black out twice the patch.
"""

import math

import numpy as np
from scipy import ndimage

_GAP = 5  # Marks this close belong to one patch.
_SIDES_TRIED = 12


def completed(mask: np.ndarray) -> np.ndarray:
    """The mask and its squares."""
    clusters, _ = ndimage.label(ndimage.maximum_filter(mask, _GAP))
    result = mask.copy()
    for number, near in enumerate(ndimage.find_objects(clusters), 1):
        result[near][_closest_square(mask[near] & (clusters[near] == number))] = True
    return result


def _closest_square(mask: np.ndarray) -> tuple[slice, slice]:
    sums = np.pad(mask.cumsum(0).cumsum(1), ((1, 0), (1, 0)))
    largest = min(mask.shape)
    smallest = min(largest, math.ceil(math.sqrt(sums[-1, -1]) / 2))
    closest = []
    for side in np.linspace(smallest, largest, _SIDES_TRIED).round().astype(int).tolist():
        inside = (
            sums[side:, side:] + sums[:-side, :-side] - sums[side:, :-side] - sums[:-side, side:]
        )
        top, left = np.unravel_index(inside.argmax(), inside.shape)
        distance = (side**2 - inside[top, left]) + (sums[-1, -1] - inside[top, left])
        closest.append((distance / side**2, top, left, side))
    _, top, left, side = min(closest)
    return slice(top, top + side), slice(left, left + side)
