"""Joining photos on one plane: a pair on its canvas, or a folder of tiles, scans or maps. A matrix is [3, 3]."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch

from configurator import UserError
from data import progress
from models import zoom_and_shift
from predict.views import CPU, area_scales, grid_over, shared_points, stretch, warp_photo
from toolbox.formats.images import resize
from toolbox.formats.messages import warn_once

CANVAS_PIXELS = 50_000_000
# Bases [K, 3, 3] of the small changes to a matrix: of any homography, and of a similarity.
PROJECTIVE = np.eye(9)[:8].reshape(8, 3, 3)
ZOOM = PROJECTIVE[0] + PROJECTIVE[4]
TURN = PROJECTIVE[3] - PROJECTIVE[1]
SIMILAR = np.stack([ZOOM, TURN, PROJECTIVE[2], PROJECTIVE[5]])  # and the two shifts


class Seam(NamedTuple):
    """Two photos that overlap."""

    photos: tuple[int, int]
    points: np.ndarray  # [2, 32, 2]: the same places in each
    confidence: float


def move(H: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Matrices [..., 3, 3] applied to points [..., N, 2]."""
    columns = H.swapaxes(-1, -2)
    mapped = points @ columns[..., :2, :] + columns[..., 2:, :]
    return mapped[..., :2] / mapped[..., 2:]


def footprint(photo: np.ndarray, H: np.ndarray) -> np.ndarray:
    """[2, 2]: the top left and bottom right of where H sends the photo, without what lies beyond the horizon."""
    height, width = photo.shape[:2]
    corners = np.array([[0, 0], [width, 0], [width, height], [0, height]]) - 0.5
    points = np.concatenate([corners, grid_over((height, width), CPU)[0].numpy()])
    in_front = area_scales(torch.tensor(H)[None], torch.tensor(points)).numpy() > 0
    return np.quantile(move(H, points[in_front]), [0, 1], axis=0)


# ---- Draw


def depth_in_field(photo: np.ndarray) -> np.ndarray:
    """uint8 [128, 128]: how far each place lies from the photo's edge, or from a dark rim such as an eyepiece's."""
    from scipy.ndimage import binary_fill_holes, distance_transform_edt

    brightness = resize(photo, 128, 128)[..., :3].max(2)
    field = binary_fill_holes(brightness >= np.quantile(brightness, 0.9) / 4)
    depth = distance_transform_edt(np.pad(field, 1))[1:-1, 1:-1]  # at most 64
    return (3 * depth).astype(np.uint8)


def draw_mosaic(
    photos: Sequence[np.ndarray], to_plane: Sequence[np.ndarray], margin: float = math.inf
) -> tuple[np.ndarray, np.ndarray]:
    """The RGB or RGBA photos faded together on a plane, as RGBA, and the matrix from that plane to the picture.

    It reaches at most `margin` times the first photo's size beyond the box of that size at the origin.
    """
    boxes = np.stack([footprint(photo, H) for photo, H in zip(photos, to_plane)])
    boxes = (boxes + 0.5).round()  # [photos, 2, 2], in edges of pixels
    extent = np.array(photos[0].shape[1::-1])
    boxes = boxes.clip(-margin * extent, (margin + 1) * extent)
    low = boxes.min((0, 1))
    area = np.prod(boxes.max((0, 1)) - low)
    zoom = min(math.sqrt(CANVAS_PIXELS / area), 1)
    if zoom < 1:
        warn_once(f"a canvas is scaled down to {CANVAS_PIXELS // 10**6} megapixels")
    to_canvas = np.array(zoom_and_shift(zoom, *(zoom * (0.5 - low) - 0.5)))
    boxes = (zoom * (boxes - low)).astype(int)

    width, height = boxes.max((0, 1))
    canvas = np.zeros((height, width, 4), np.uint8)
    totals = np.full((height, width), 1e-6, np.float32)  # of the weights so far
    for photo, H, (left, top, right, bottom) in zip(photos, to_plane, boxes.reshape(-1, 4)):
        if photo.shape[2] == 3:
            photo = np.insert(photo, 3, 255, axis=2)  # opaque
        box = np.s_[top:bottom, left:right]
        to_box = zoom_and_shift(1, -left, -top) @ to_canvas @ H
        below = canvas[box]
        layer = warp_photo(photo, to_box, below.shape[:2])
        depth = depth_in_field(photo)
        to_photo = stretch(depth.shape, photo.shape[:2])[0].numpy()
        depth = warp_photo(depth, to_box @ to_photo, below.shape[:2])

        # A running weighted mean. A dark rim shows only where no other photo does.
        weight = (depth[..., 0] + np.float32(1)) ** 2 * layer[..., 3]
        totals[box] += weight
        weight /= totals[box]
        for old, new, share in zip(below, layer, weight):  # row by row, to spare memory
            change = new[:, :3] - old[:, :3].astype(np.float32)
            old[:, :3] = (old[:, :3] + share[:, None] * change).round()
        below[..., 3] = np.maximum(below[..., 3], layer[..., 3])
    return canvas, to_canvas


# ---- Place


def find_seams(register: Callable, photos: Sequence[np.ndarray]) -> tuple[np.ndarray, list[Seam]]:
    """The seams of the largest group of photos that hang together, and rough matrices [photos, 3, 3] to its plane."""
    to_plane = np.stack([np.eye(3)] * len(photos))  # of each photo's own group
    groups = np.arange(len(photos))
    colours = [photo[..., :3] for photo in photos]
    sizes = [photo.shape[:2] for photo in photos]
    middles = np.array(sizes)[:, None, ::-1] / 2  # [photos, 1, 2]
    steps: Counter[int] = Counter()  # how often photos that far apart in the list have overlapped
    seams = []

    def overlap(new: int, old: int, H: np.ndarray) -> np.ndarray:
        return shared_points(torch.tensor(H)[None], sizes[new], sizes[old]).numpy()

    def join(new: int, old: int) -> np.ndarray | None:
        H, confidence, ok = register(colours[new], colours[old])
        points = overlap(new, old, H)
        if not ok or not len(points):
            return None
        points = points[np.linspace(0, len(points) - 1, 32).astype(int)]
        seams.append(Seam((new, old), np.stack([points, move(H, points)]), confidence))
        steps[new - old] += 1
        return H

    for new in progress(range(len(photos)), unit="photo"):
        # Search each other group for a neighbour. A scan repeats its steps, so those are tried first.
        tried = set()
        for old in sorted(range(new), key=lambda old: (-steps[new - old], new - old)):
            if groups[old] == groups[new]:
                continue
            tried.add(old)
            if (H := join(new, old)) is not None:
                own = groups == groups[new]
                to_plane[own] = to_plane[old] @ H @ np.linalg.inv(to_plane[new]) @ to_plane[own]
                groups[own] = groups[old]

        # Now that it has a place, the nearest of the others closes a loop, so that errors do not add up.
        places = move(to_plane, middles)[:, 0]
        others = [old for old in range(new) if groups[old] == groups[new] and old not in tried]
        if others:
            distances = np.linalg.norm(places[others] - places[new], axis=1)
            old = others[distances.argmin()]
            expected = np.linalg.inv(to_plane[old]) @ to_plane[new]
            if len(overlap(new, old, expected)):
                join(new, old)
    largest = np.bincount(groups).argmax()
    return to_plane, [seam for seam in seams if groups[seam.photos[0]] == largest]


def adjust(start: np.ndarray, seams: list[Seam], free: list[int], changes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Close all seams at once, by Gauss-Newton along those `changes` to the `free` matrices.

    Also gives the gap that is left at each seam, in pixels. scipy's least_squares is slow to converge on a long row.
    """
    from scipy.sparse import bsr_array
    from scipy.sparse.linalg import spsolve

    ends = np.array([seam.photos for seam in seams])  # [seams, 2]
    points = np.stack([seam.points for seam in seams])  # [seams, 2, 32, 2]
    unknowns = np.arange(len(start) * len(changes)).reshape(len(start), -1)  # their numbers, [photos, K]
    matrices = start.copy()
    for iteration in range(8):
        places = move(matrices[ends], points)
        misses = places[:, 1] - places[:, 0]
        gaps = np.linalg.norm(misses, axis=2).mean(1)
        trust = (1 + gaps * (iteration > 0)) ** -0.5  # so that one wrong seam does not bend the others

        # The Jacobian has a row of blocks for each seam, and in it a block for each of its two photos.
        nudges = np.eye(3) + 1e-8 * changes  # for finite differences
        nudged = [move(matrices[ends] @ nudge, points) for nudge in nudges]
        slopes = np.stack([(there - places) / 1e-8 for there in nudged], -1)  # [seams, 2, 32, 2, K]
        slopes *= np.outer(trust, [1, -1])[..., None, None, None]
        blocks = slopes.reshape(ends.size, -1, len(changes))
        row_starts = range(0, ends.size + 1, 2)
        jacobian = bsr_array((blocks, ends.ravel(), row_starts)).tocsc()
        jacobian = jacobian[:, unknowns[free].ravel()]

        residuals = (trust[:, None, None] * misses).ravel()
        steps = spsolve(jacobian.T @ jacobian, jacobian.T @ residuals).reshape(len(free), -1)
        matrices[free] += matrices[free] @ np.tensordot(steps, changes, 1)
    return matrices, gaps


def place(register: Callable, photos: Sequence[np.ndarray]) -> tuple[dict[int, np.ndarray], np.ndarray]:
    """The matrix of each photo that has a place, to the plane of the middle one (listed first), and all confidences."""
    rough, seams = find_seams(register, photos)
    if not seams:
        raise UserError("no two of these photos were found to overlap; a pair at another zoom or tilt needs --target")
    placed = np.unique([seam.photos for seam in seams])
    centres = np.stack([footprint(photos[i], rough[i]).mean(0) for i in placed])
    off_centre = np.linalg.norm(centres - centres.mean(0), axis=1)
    middle, *free = placed[off_centre.argsort(kind="stable")]
    rough = np.linalg.inv(rough[middle]) @ rough

    # Narrow seams say little about perspective, so it is allowed only where turns, zooms and shifts leave gaps.
    identities = np.stack([np.eye(3)] * len(photos))
    matrices, gaps = adjust(identities, seams, free, SIMILAR)
    if gaps.mean() > 0.3:
        matrices, gaps = adjust(rough, seams, free, PROJECTIVE)
    for i in placed:
        low, high = footprint(photos[i], matrices[i])
        if not (high - low).max() < 3 * max(photos[i].shape):  # true of NaN too
            raise UserError("these photos turn too far to lie on one plane; use a panorama stitcher")

    confidences = np.zeros(len(photos))
    for seam in seams:
        np.maximum.at(confidences, list(seam.photos), seam.confidence)
    for seam, gap in zip(seams, gaps):
        if gap > max(2, max(photos[middle].shape) / 200):  # it stays open, so one of its photos is out of place
            confidences[list(seam.photos)] = 0
    return {i: matrices[i] for i in (middle, *free)}, confidences
