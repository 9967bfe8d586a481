"""Joining photos on one plane: a pair on its canvas, or a folder of tiles, scans or maps."""

import itertools
import math
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from configurator import UserError
from data import attempt
from models import constant, equations, pixel_grid, project
from predict.jobs import Job, list_inputs, prepare_outputs, report_bad_files
from predict.views import GRID, Pyramid, area_scales, draw_in_pieces, grid_over, shared_points, view_at
from toolbox.formats.files import BadFile, write_json
from toolbox.formats.images import read_alpha, read_image, write_image
from toolbox.messages import counted, progress, say, some, warn_once

CANVAS_PIXELS = 50_000_000
_REACH = 3  # a photo that would be this many times longer on the plane than it is belongs to a wide panorama
# The changes of a matrix's eight unknowns that keep shapes: a zoom, a turn and two shifts.
_SIMILAR = [[1, 0, 0, 0, 1, 0, 0, 0], [0, -1, 0, 1, 0, 0, 0, 0], [0, 0, 1, 0, 0, 0, 0, 0], [0, 0, 0, 0, 0, 1, 0, 0]]


class _Seam(NamedTuple):
    """Two photos that overlap."""

    first: str
    second: str
    points: Tensor  # [1, N, 2] in the first
    moved: Tensor  # [1, N, 2]: the same in the second
    confidence: float


def with_alpha(image: np.ndarray, path: Path) -> np.ndarray:
    """The image that was read from `path`, as RGBA if that file has transparency."""
    alpha = read_alpha(path)
    return image if alpha is None else np.dstack([image, alpha])


def _blend(layers: list[tuple[Pyramid, Tensor]], shift: Tensor, size: tuple[int, int]) -> Tensor:
    """RGBA [1, 4, height, width]: the mean of photos, each seen through its matrix and faded towards its own edges."""
    pixels = pixel_grid(*size, shift).view(1, -1, 2)
    colours = torch.zeros(1, 3, *size, device=shift.device)
    weights = torch.zeros_like(colours[:, :1])
    alpha = torch.zeros_like(weights)
    for photo, to_photo in layers:
        layer = photo.look(to_photo @ shift, size)
        extent = constant(photo.size[::-1], shift)
        places = (project(to_photo @ shift, pixels) + 0.5) / extent  # 0..1 in the photo
        from_edge = torch.minimum(places, 1 - places).amin(2).clamp(min=0)
        from_edge = from_edge.view(1, 1, *size).float()
        opacity = (from_edge > 0) * (layer[:, 3:] if layer.shape[1] == 4 else 1.0)
        weight = from_edge * opacity
        colours += weight * layer[:, :3]
        weights += weight
        alpha = alpha.maximum(opacity)
    return torch.cat([colours / weights.clamp(min=1e-12), alpha], 1)


def _corners(photo: Pyramid, like: Tensor) -> Tensor:
    """[1, 4, 2]: the photo's outer corners."""
    height, width = photo.size
    return constant([[[0, 0], [width, 0], [width, height], [0, height]]], like) - 0.5


def _footprint(photo: Pyramid, H: Tensor) -> Tensor:
    """[N, 2]: where H sends points from all over the photo, without those beyond the horizon."""
    points = torch.cat([_corners(photo, H), grid_over(photo.size, H.device)], 1)
    return project(H, points)[0, area_scales(H, points[0]) > 0]


def draw_mosaic(photos: list[Pyramid], to_plane: list[Tensor], margin: float = math.inf) -> tuple[np.ndarray, Tensor]:
    """An RGBA picture of the first photo's plane, up to `margin` of its sizes around it; and the matrix to that."""
    footprints = [_footprint(photo, H) for photo, H in zip(photos, to_plane)]
    low, high = (torch.cat(footprints) + 0.5).round().aminmax(dim=0)
    extent = constant(photos[0].size[::-1], low)
    if (low < -margin * extent).any() or (high > (margin + 1) * extent).any():
        warn_once(f"a canvas is cut off at {margin} times the target's size beyond each of its sides")
    low = torch.maximum(low, -margin * extent)
    high = torch.minimum(high, (margin + 1) * extent)
    pixel = max(((high - low).prod().item() / CANVAS_PIXELS) ** 0.5, 1)  # in those of the plane
    if pixel > 1:
        warn_once(f"a canvas is scaled down to {CANVAS_PIXELS // 10**6} megapixels")
    view = view_at(low[None] - 0.5, pixel)  # from the picture to the plane

    def piece(shift: Tensor, size: tuple[int, int]) -> Tensor:
        start, end = project(view @ shift, constant([[[-1, -1], size[::-1]]], view))[0]
        layers = []
        for photo, H, points in zip(photos, to_plane, footprints):
            if (points > start).any(0).all() and (points < end).any(0).all():  # most of a large mosaic lies elsewhere
                layers.append((photo, H.inverse() @ view))
        return _blend(layers, shift, size)

    width, height = ((high - low) / pixel).int().tolist()
    return draw_in_pieces(piece, np.empty((height, width, 4), np.uint8), view), view.inverse()


def _find_seams(register: Callable, photos: dict[str, Pyramid]) -> tuple[dict[str, Tensor], list[_Seam]]:
    """The largest group of photos that hang together, with a rough matrix to one plane for each, and their seams."""
    names = list(photos)
    identity = torch.eye(3, dtype=torch.float64, device=photos[names[0]].device)[None]
    groups = {name: {name: identity} for name in names}  # each photo's group, with every member's matrix
    pairs = [pair for gap in range(1, len(names)) for pair in zip(names, names[gap:])]  # a scan's neighbours first
    seams = []
    for first, second in progress(pairs, unit="pair"):
        group = groups[first]
        sizes = (photos[first].size, photos[second].size)
        if second in group:  # both are placed, so most such pairs are known to lie apart
            expected = shared_points(group[second].inverse() @ group[first], *sizes)
            if len(expected) < 0.04 * GRID**2:
                continue
        found = register(photos[first].image[..., :3], photos[second].image[..., :3])
        H = constant(found.H[None], identity)
        points = shared_points(H, *sizes)[None]
        if not found.ok or not points.numel():
            continue
        seams.append(_Seam(first, second, points, project(H, points), found.confidence))
        if second not in group:
            to_plane = group[first] @ H.inverse() @ groups[second][second].inverse()
            for name, matrix in groups[second].items():
                group[name] = to_plane @ matrix
                groups[name] = group
    largest = max(groups.values(), key=len)
    return largest, [seam for seam in seams if seam.first in largest]


def _adjust(start: dict[str, Tensor], seams: list[_Seam], size: int, basis: Tensor) -> tuple[dict[str, Tensor], float]:
    """Close all seams at once by Gauss-Newton, along the changes in basis [K, 8]. The first photo stays in place.

    Returns the matrices, and the mean gap that is left, in pixels.
    """
    matrices = dict(start)
    index = {name: i for i, name in enumerate(matrices)}
    unit = constant([1 / size, 1 / size, 1], basis).diag()  # the plane, in photo sizes
    for iteration in range(8):
        normal = basis.new_zeros(len(index), len(basis), len(index), len(basis))
        pull = basis.new_zeros(len(index), len(basis))
        gaps = []
        for seam in seams:
            here = project(unit @ matrices[seam.first], seam.points)
            there = project(unit @ matrices[seam.second], seam.moved)
            gaps.append(size * (there - here).norm(dim=2).mean().item())
            trust = 1 / (1 + gaps[-1] * (iteration > 0))  # so that one wrong seam does not bend the others
            ends = [
                (index[name], sign * basis @ equations(*points.unbind(2), *points.unbind(2))[0])  # [K, 2N]
                for name, points, sign in ((seam.first, here, 1), (seam.second, there, -1))
            ]
            for (i, slopes), (j, others) in itertools.product(ends, ends):
                normal[i, :, j] += trust * slopes @ others.T
            for i, slopes in ends:
                pull[i] += trust * slopes @ (there - here)[0].T.flatten()
        free = pull[1:].numel()
        system = normal[1:, :, 1:].reshape(free, free)
        steps = torch.linalg.solve(system, pull[1:].flatten()).view(-1, len(basis))
        for name, step in zip(list(matrices)[1:], steps @ basis):
            change = torch.cat([step, step.new_zeros(1)]).view(3, 3)
            matrices[name] = matrices[name] + unit.inverse() @ change @ unit @ matrices[name]
    return matrices, float(np.mean(gaps))


def _place(register: Callable, photos: dict[str, Pyramid]) -> tuple[dict[str, Tensor], list[_Seam]]:
    """The matrix from each photo that has a place to the plane of the middle one, and the seams between them."""
    rough, seams = _find_seams(register, photos)
    if not seams:
        raise UserError("no two of these photos were found to overlap; a pair at another zoom or tilt needs --target")
    centres = torch.stack([project(H, _corners(photos[name], H))[0].mean(0) for name, H in rough.items()])
    remoteness = torch.cdist(centres, centres).sum(1)
    order = [list(rough)[i] for i in remoteness.argsort(stable=True)]  # the middle one first
    rough = {name: rough[order[0]].inverse() @ rough[name] for name in order}

    # Narrow seams say little about perspective, so it is allowed only where turns, zooms and shifts leave gaps.
    size = max(photos[order[0]].size)
    basis = constant(_SIMILAR, centres)
    matrices, gap = _adjust(dict.fromkeys(order, rough[order[0]]), seams, size, basis)
    if gap > 0.3:
        matrices, gap = _adjust(rough, seams, size, torch.eye(8).to(basis))
    if gap > 2:
        warn_once(f"the seams stay {gap:.1f} pixels apart on average: these photos do not lie on one plane")
    for name, H in matrices.items():
        longest = project(H, _corners(photos[name], H)).diff(dim=1).abs().max()
        if not longest < _REACH * max(photos[name].size):
            raise UserError(f"{name}: too far round to lie on one plane with {order[0]}; use a panorama stitcher")
    return matrices, seams


def write_mosaic(register: Callable, device: torch.device, source: str, output: str) -> None:
    """Write mosaic.png, and each photo's matrix to it. register(image, target) gives the script's Alignment."""
    paths = list_inputs(source, "input")
    if len(paths) < 2:
        raise UserError(f"{source}: a mosaic needs a folder of two or more photos; to align one, give --target")
    picture = Path(output, "mosaic.png")
    answers = {name: Path(output, f"{name}.json") for name in paths}
    jobs = [Job(name, {"image": paths[name]}, {"answer": answers[name]}) for name in paths]
    prepare_outputs(jobs, [picture])
    images = [attempt(lambda path: with_alpha(read_image(path), path), path) for path in paths.values()]
    photos = {name: Pyramid(image, device) for name, image in zip(paths, images) if not isinstance(image, BadFile)}
    if len(photos) < 2:
        report_bad_files(images)

    matrices, seams = _place(register, photos)
    canvas, to_canvas = draw_mosaic([photos[name] for name in matrices], list(matrices.values()))
    write_image(picture, canvas, like=paths[next(iter(matrices))])
    for name in photos:
        is_placed = name in matrices
        H = to_canvas[0] @ matrices[name][0] if is_placed else torch.eye(3)
        H = H / H[2, 2]
        confidence = max((seam.confidence for seam in seams if name in seam[:2]), default=0.0)
        write_json(answers[name], {"H": H.tolist(), "confidence": confidence, "ok": is_placed})
    say(f"joined {counted(len(matrices), 'photo')} in {picture}")
    if left_out := [paths[name].name for name in photos if name not in matrices]:
        say(f'{len(left_out)} left out, as no overlap with those was found ("ok": false): {some(left_out, 20)}')
    report_bad_files(images)
