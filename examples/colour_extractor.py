"""An extractor of your own: the mean colour of each cell of a frame.

reelqa extract videos --store features.zarr --features examples/colour_extractor.py:Colours \
    --feature-options cells=3
"""

import numpy as np
from PIL import Image

from reelqa.features import Extractor
from reelqa.store import Layout


class Colours(Extractor):
    source = "frames"
    outputs = ("colours",)

    def __init__(self, weights, *, cells: int = 2):
        """Keyword-only arguments are options. `weights` is None, as it declares no checkpoint."""
        self.cells = cells
        self.layouts = {"colours": Layout.dense(3 * cells * cells)}

    def prepare(self, rgb):
        """Shrink one (height, width, 3) uint8 frame. This runs beside the decoder."""
        small = Image.fromarray(rgb).resize((self.cells, self.cells), Image.Resampling.BOX)
        return np.asarray(small)

    def compute(self, batch):
        """One row for each prepared frame."""
        return {"colours": np.stack(batch).reshape(len(batch), -1) / 255}
