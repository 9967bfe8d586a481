"""Segments from maps: connected parts, fusion by cores, flooding, and grouping by centres."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor


class Category(NamedTuple):
    id: int  # as the label files have it
    name: str
    isthing: int  # 1: countable objects; 0: stuff


class Panoptic(NamedTuple):
    ids: np.ndarray  # [H, W]: each pixel's segment; 0 is void
    classes: np.ndarray  # [segments + 1]: indices into the categories; -1 for void
    crowd: np.ndarray  # [segments + 1]: things whose instances are not told apart


def thing_flags(categories: Sequence[Category]) -> np.ndarray:
    return np.array([category.isthing for category in categories], bool)


def components(values: np.ndarray) -> np.ndarray:
    """Number the 4-connected regions of equal value from 0, by joining horizontal runs."""
    width = values.shape[1]
    starts_run = np.ones(values.shape, bool)
    starts_run[:, 1:] = values[:, 1:] != values[:, :-1]
    run_starts = np.flatnonzero(starts_run)

    # Two equal runs, one above the other, touch first in a column where one of them starts.
    contacts = np.flatnonzero((values[1:] == values[:-1]) & (starts_run[1:] | starts_run[:-1]))
    above = np.searchsorted(run_starts, contacts, "right") - 1
    below = np.searchsorted(run_starts, contacts + width, "right") - 1

    # Union-find on all contacts at once: the larger root points at the smaller, then the paths are shortened.
    root = np.arange(len(run_starts))
    while (root[above] != root[below]).any():
        larger = np.maximum(root[above], root[below])
        smaller = np.minimum(root[above], root[below])
        np.minimum.at(root, larger, smaller)
        while (root[root] != root).any():
            root = root[root]

    numbers = np.unique(root, return_inverse=True)[1].astype(np.int32)
    run_lengths = np.diff(run_starts, append=values.size)
    return np.repeat(numbers, run_lengths).reshape(values.shape)


def from_maps(classes: np.ndarray, instances: np.ndarray, is_thing: np.ndarray) -> Panoptic:
    """One segment for each class of stuff and each instance. Thing pixels without an instance are a crowd."""
    is_thing = np.append(is_thing, False)  # void is -1, which picks the appended False
    instances = np.where(is_thing[classes], instances, 0)  # stuff has no instances
    keys = (classes.astype(np.int64) + 1) * 2**32 + instances  # one number for each (class, instance); void is 0

    flat = keys.ravel()
    starts_run = np.append(True, flat[1:] != flat[:-1])  # far fewer to sort than there are pixels
    segment_keys = np.union1d(flat[starts_run], [0])
    segment_classes = segment_keys // 2**32 - 1
    has_no_instance = segment_keys % 2**32 == 0
    ids = np.searchsorted(segment_keys, keys).astype(np.int32)
    return Panoptic(ids, segment_classes, crowd=is_thing[segment_classes] & has_no_instance)


def local_maximum(maps: Tensor, reach: int) -> Tensor:
    """Within `reach` pixels of each. Two thin windows are faster than a square one."""
    maps = F.max_pool2d(maps, (2 * reach + 1, 1), stride=1, padding=(reach, 0))
    return F.max_pool2d(maps, (1, 2 * reach + 1), stride=1, padding=(0, reach))


def shifted_copies(maps: Tensor) -> list[Tensor]:
    """maps [C, H, W], shifted in each of eight directions by 2 pixels and by 5."""
    height, width = maps.shape[1:]
    padded = F.pad(maps, [5] * 4, "replicate")
    shifted = []
    for distance, dy, dx in itertools.product((2, 5), (-1, 0, 1), (-1, 0, 1)):
        if dy or dx:
            top = 5 + distance * dy
            left = 5 + distance * dx
            shifted.append(padded[:, top : top + height, left : left + width])
    return shifted


def snap_to_edges(probabilities: Tensor, image: Tensor, rounds: int) -> Tensor:
    """Average probabilities [C, H, W] among neighbours of like colour in image [3, H, W].

    Outlines from 14-pixel patches then move onto the picture's own edges.
    """
    differences = torch.stack([(other - image).abs().mean(0) for other in shifted_copies(image)])  # [16, H, W]
    tolerance = differences.mean(0) / 2 + 0.002  # relative, so that it works in shade too
    weights = (-differences / tolerance).softmax(0)
    for _ in range(rounds):
        others = shifted_copies(probabilities)
        probabilities = torch.zeros_like(probabilities)
        for weight, other in zip(weights, others):
            probabilities += weight * other
    return probabilities


def nearest(points: np.ndarray, sites: np.ndarray) -> np.ndarray:
    """For each of points [N, 2], the index of the nearest of sites [M, 2]."""
    if len(points) > 4096 and len(sites) > 256:  # a large field: halve it, and drop the sites out of each half's reach
        found = np.zeros(len(points), int)
        order = points[:, np.ptp(points, axis=0).argmax()].argsort()
        for half in np.array_split(order, 2):
            middle = points[half].mean(0)
            radius = np.linalg.norm(points[half] - middle, axis=1).max()
            distances = np.linalg.norm(sites - middle, axis=1)
            in_reach = np.flatnonzero(distances <= distances.min() + 2 * radius + 1)
            found[half] = in_reach[nearest(points[half], sites[in_reach])]
        return found

    origin = sites[0]  # small coordinates keep float32 exact
    queries = torch.tensor(points - origin, dtype=torch.float32)
    targets = torch.tensor(sites - origin, dtype=torch.float32)
    half_squares = targets.square().sum(1) / 2
    chunk_size = max(2**18 // len(sites), 1)  # bounds the table of distances
    indices = []
    for chunk in queries.split(chunk_size):
        table = torch.addmm(half_squares, chunk, targets.T, alpha=-1)  # |q - t|² / 2, less a constant for each q
        indices.append(table.numpy().argmin(1))
    return np.concatenate(indices)


def indices_by_value(values: np.ndarray) -> dict[int, np.ndarray]:
    order = values.argsort(kind="stable")
    kinds, starts = np.unique(values[order], return_index=True)
    return dict(zip(kinds.tolist(), np.split(order, starts[1:])))


def share_out(
    blobs: np.ndarray, pixels: np.ndarray, aims: np.ndarray, sites: np.ndarray, owners: np.ndarray
) -> np.ndarray:
    """An instance for each of pixels [N, 2]: the owner of the site, in its own blob, that is nearest to its aim."""
    pixel_blobs = blobs[*pixels.T]
    instances = owners.max(initial=0) + pixel_blobs  # a blob without a site is one instance
    sites_in = indices_by_value(blobs[*sites.T])
    for blob, members in indices_by_value(pixel_blobs).items():
        if blob in sites_in:
            candidates = owners[sites_in[blob]]
            is_contested = candidates.min() < candidates.max()
            instances[members] = candidates[nearest(aims[members], sites[sites_in[blob]]) if is_contested else 0]
    return instances


def find_cores(blobs: np.ndarray, interior: np.ndarray, min_core: float) -> np.ndarray:
    """Number the connected parts of each blob's interior that have `min_core` pixels. 0 elsewhere."""
    inner = np.where(interior, blobs, 0)
    parts = components(inner)
    is_large = np.bincount(parts.ravel()) >= min_core
    return np.where(is_large[parts] & (inner > 0), parts + 1, 0)


def find_rims(cores: np.ndarray) -> np.ndarray:
    """True on the pixels of a core that have one of their four neighbours outside it."""
    padded = np.pad(cores, 1)
    enclosed = np.ones(cores.shape, bool)
    for neighbour in (padded[:-2, 1:-1], padded[2:, 1:-1], padded[1:-1, :-2], padded[1:-1, 2:]):
        enclosed &= neighbour == cores
    return (cores > 0) & ~enclosed


def _grow(cores: np.ndarray, blobs: np.ndarray) -> None:
    """A blob's pixels that are in no core join its nearest core, whose nearest pixel is always on its rim."""
    rim = np.argwhere(find_rims(cores))  # [N, 2]: (y, x)
    loose = np.argwhere((blobs > 0) & (cores == 0))
    cores[*loose.T] = share_out(blobs, loose, loose, rim, owners=cores[*rim.T])


def fuse(classes: np.ndarray, interior: np.ndarray, is_thing: np.ndarray, min_core: float) -> np.ndarray:
    """Instance numbers [H, W], 0 on stuff. Each blob of a thing class is shared out among its interior cores."""
    blobs = np.where(is_thing[classes], components(classes) + 1, 0)
    cores = find_cores(blobs, interior, min_core)
    _grow(cores, blobs)
    return cores


def flood(classes: np.ndarray, depth: np.ndarray, is_thing: np.ndarray, level: float, min_core: float) -> np.ndarray:
    """As `fuse`, for a map of depths: the cores that are deeper than `level` grow outwards in steps, as in a watershed.

    Two objects then meet in the valley between them, and one that does not reach `level` gets its core further down.
    """
    blobs = np.where(is_thing[classes], components(classes) + 1, 0)
    cores = find_cores(blobs, depth > level, min_core)
    for share in (2 / 3, 1 / 3):
        _grow(cores, find_cores(blobs, depth > share * level, min_core))
    _grow(cores, blobs)
    return cores


MIN_PEAK = 0.1  # of the heat map, for a centre
PEAK_WINDOW = 7  # pixels: a centre is the highest point of a square with this side


def find_peaks(centre: Tensor, limit: int | None = None, window: int = PEAK_WINDOW) -> np.ndarray:
    """The (y, x) of the `limit` highest peaks of a heat map [1, H, W], highest first."""
    is_peak = (centre > MIN_PEAK) & (centre == local_maximum(centre, window // 2))
    order = centre[is_peak].argsort(descending=True, stable=True)
    return is_peak[0].nonzero()[order[:limit]].cpu().numpy()


def group(classes: np.ndarray, centre: Tensor, offset: Tensor, is_thing: np.ndarray, limit: int) -> np.ndarray:
    """Instance numbers, 0 on stuff: each thing pixel joins the peak of centre [1, H, W] nearest to where it points."""
    peaks = find_peaks(centre, limit)
    pixels = np.argwhere(is_thing[classes])  # [N, 2]: (y, x)
    instances = np.zeros(classes.shape, np.int32)
    if len(peaks) and len(pixels):
        ways = offset.cpu().numpy()[:, *pixels.T].T  # [N, 2]
        instances[*pixels.T] = 1 + nearest(pixels + ways, peaks)
    return instances


def group_in_blobs(on_thing: np.ndarray, centre: Tensor, offset: Tensor, window: int) -> np.ndarray:
    """As `group`, for any number of small objects: a pixel can join only a peak in its own connected blob."""
    blobs = np.where(on_thing, components(on_thing) + 1, 0)
    peaks = find_peaks(centre, window=window)
    pixels = np.argwhere(on_thing)
    aims = pixels + offset.cpu().numpy()[:, *pixels.T].T
    blobs[*pixels.T] = share_out(blobs, pixels, aims, peaks, owners=np.arange(1, len(peaks) + 1))
    return blobs


def majority_classes(classes: np.ndarray, instances: np.ndarray, count: int) -> np.ndarray:
    """The map of `count` classes, with each instance in the class that most of its pixels have."""
    inside = instances > 0
    votes = np.zeros((instances.max() + 1, count), int)
    np.add.at(votes, (instances[inside], classes[inside]), 1)
    voted = classes.copy()
    voted[inside] = votes.argmax(1)[instances[inside]]
    return voted
