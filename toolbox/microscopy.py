"""A microscope's picture in 8 bits, at levels that no speck of debris decides; and whether it shows anything."""

from pathlib import Path

import numpy as np

from toolbox.files import BadFile
from toolbox.images import Levels, Planes, choose_levels, is_deep, ranges_in_use, read_channels, read_image, to_8_bits

_BIN = 4  # pixels along a side that are averaged, which divides white noise by as much
_BLOCK = 8  # bins along the side of a block, in which an object stands out from its background
_SIGNAL = 10  # deviations of the binned noise; noise alone spans about 5 in a block
_HEADROOM = 4  # what is this much brighter than the typical object may burn out


def _blocks(plane: np.ndarray, side: int) -> np.ndarray:
    """[H / side, side, W / side, side]; a rest at the edges is filled by reflection."""
    padding = [(0, -length % side) for length in plane.shape]
    plane = np.pad(plane, padding, "symmetric")
    return plane.reshape(len(plane) // side, side, -1, side)


def _steady_range(plane: np.ndarray, low: float, high: float) -> tuple[float, float]:
    plane = np.nan_to_num(plane.astype(np.float32), nan=low).clip(low, high)
    noise = float(np.abs(np.diff(plane[::_BIN])).mean())  # about one deviation
    binned = _blocks(plane, _BIN).mean((1, 3))
    blocks = _blocks(binned, _BLOCK)
    peaks = blocks.max((1, 3))
    has_signal = peaks - blocks.min((1, 3)) > _SIGNAL * noise / _BIN
    if not has_signal.any():
        return low, high
    typical = float(np.median(peaks[has_signal]))
    return low, min(high, low + _HEADROOM * (typical - low))


def _steady_levels(planes: Planes) -> Levels | None:
    """None where the usual levels serve."""
    pixels = planes.pixels
    is_small = min(pixels.shape[:2]) < _BIN * _BLOCK
    if pixels.dtype in (np.uint8, bool) or planes.is_colour or is_small:
        return None
    usual = ranges_in_use(planes)  # [channels, 2]
    steady = usual.copy()
    for channel, (low, high) in enumerate(usual):
        steady[channel] = _steady_range(pixels[..., channel], low, high)
    if np.array_equal(steady, usual):
        return None
    return choose_levels(steady, pixels.dtype)


def read_specimen(path: Path, channel: int = 0) -> np.ndarray:
    """As `read_image`; or with a `channel`, counted from 1, that one alone as grey."""
    if channel:
        planes = read_channels(path)
        count = planes.pixels.shape[2]
        if channel > count > 1:
            raise BadFile(f"{path}: has {count} channels, so there is no --channel={channel}")
        planes = Planes(planes.pixels[..., [min(channel, count) - 1]], is_colour=False)
        return to_8_bits(path, planes, _steady_levels(planes)).repeat(3, 2)
    try:
        levels = _steady_levels(read_channels(path)) if is_deep(path) else None
    except BadFile:  # the reader, which may be a user's own, has the last word
        levels = None
    return read_image(path, levels) if levels else read_image(path)


def is_colourless(image: np.ndarray) -> bool:
    return bool(np.ptp(image[::4, ::4], axis=2).max() <= 2)  # JPEG may round the channels apart


def looks_blank(image: np.ndarray) -> bool:
    """Whether its levels spread as noise does, in one bell, as an empty well's do once they have been stretched."""
    if min(image.shape[:2]) < _BIN * _BLOCK:
        return False
    levels = _blocks(image.max(2), _BIN).mean((1, 3), np.float32)
    quantiles = np.quantile(levels, [0.0062, 0.1587, 0.5, 0.8413, 0.9938])
    median = quantiles[2]
    deviation = (quantiles[3] - quantiles[1]) / 2
    expected = median + deviation * np.array([-2.5, -1, 0, 1, 2.5])  # of a normal distribution
    is_bell = np.abs(quantiles - expected).max() < 0.5 * deviation
    has_outlier = np.abs(levels - median).max() >= 6 * deviation
    return bool(is_bell and not has_outlier)
