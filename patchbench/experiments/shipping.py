"""Copy a detector from `patchbench train` among the shipped ones. `make ship-hardened` runs this.

Its card loses the hashes of its training images, which the shipped weights share in `seen.json`.
"""

import sys
from pathlib import Path

from patchbench.benchmark import SHIPPED
from patchbench.benchmark.detectors.seen import set_seen
from patchbench.benchmark.detectors.weights import load_yolov2, read_card, save_weights

if __name__ == "__main__":
    trained = Path(sys.argv[1])
    model, card = load_yolov2(trained), read_card(trained)
    set_seen(model, ())
    save_weights(model, SHIPPED / trained.name, card.model_copy(update={"seen": ()}))
