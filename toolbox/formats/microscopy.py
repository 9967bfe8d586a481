"""One channel of a microscope's picture, and whether it shows anything."""

from pathlib import Path

import numpy as np

from toolbox.formats.files import BadFile
from toolbox.formats.images import blocks_of, read_planes, to_rgb


def read_specimen(path: Path, channel: int = 0) -> np.ndarray:
    """As `read_image`; or with a `channel`, counted from 1, that one alone as grey."""
    planes = read_planes(path)
    count = planes.pixels.shape[2]
    if channel and count > 1:
        if channel > count:
            raise BadFile(f"{path}: has {count} channels, so there is no --channel={channel}")
        planes = planes._replace(pixels=planes.pixels[..., [channel - 1]], is_colour=False)
    return to_rgb(path, planes)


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
