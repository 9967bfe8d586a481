"""Whether a microscope's picture shows anything."""

from pathlib import Path

import numpy as np

from toolbox.formats.images import blocks_of, read_image


def read_specimen(path: Path, channel: int = 0) -> np.ndarray:
    return read_image(path, channel=channel)


def is_colourless(image: np.ndarray) -> bool:
    return bool(np.ptp(image[::4, ::4], axis=2).max() <= 2)  # JPEG may round the channels apart


def looks_blank(image: np.ndarray) -> bool:
    """Whether its levels spread as noise does, in one bell, as an empty well's do once they have been stretched."""
    if min(image.shape[:2]) < 32:  # too few pixels to tell
        return False
    levels = blocks_of(image.max(2), 4).mean((1, 3), np.float32)
    quantiles = np.quantile(levels, [0.0062, 0.1587, 0.5, 0.8413, 0.9938])
    median = quantiles[2]
    deviation = (quantiles[3] - quantiles[1]) / 2
    expected = median + deviation * np.array([-2.5, -1, 0, 1, 2.5])  # of a normal distribution
    is_bell = np.abs(quantiles - expected).max() < 0.5 * deviation
    has_outlier = np.abs(levels - median).max() >= 6 * deviation
    return bool(is_bell and not has_outlier)
