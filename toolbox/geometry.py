"""Fitting homographies, and looking at pictures through them.

Points are (x, y) with pixel centres on the integers. Sizes are (height, width). Matrices are [B, 3, 3] float64.
"""

import itertools
import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from toolbox.formats.images import resize
from toolbox.tensors import constant, pixel_grid, sample, to_tensor


def cell_centres(maps: Tensor, stride: int) -> Tensor:
    """[1, N, 2]: the pixel at the middle of each cell of feature maps [B, C, rows, columns]."""
    rows, columns = maps.shape[2:]
    cells = pixel_grid(rows, columns, maps).view(1, -1, 2)
    return (cells + 0.5) * stride - 0.5


def within(points: Tensor, size: Sequence[int]) -> Tensor:
    """Which points [..., 2] lie in an image of that size."""
    last_pixel = constant(size[::-1], points) - 1
    return ((points > 0) & (points < last_pixel)).all(-1)


def corners_of(image: Tensor) -> Tensor:
    """[B, 4, 2], clockwise from the top left, at the width and height themselves as the papers have them."""
    height, width = image.shape[2:]
    corners = [[0, 0], [width, 0], [width, height], [0, height]]
    like = image.new_empty(0, dtype=torch.float64)
    return constant(corners, like).expand(len(image), 4, 2)


def project(H: Tensor, points: Tensor) -> Tensor:
    """H [B, 3, 3] applied to points [B or 1, N, 2]. In float64, which autocast and TF32 leave alone."""
    linear = H[:, :, :2].mT
    origin = H[:, None, :, 2]
    mapped = points.double() @ linear + origin  # [B, N, 3]
    depth = mapped[..., 2:]
    return mapped[..., :2] / torch.where(depth.abs() < 1e-8, 1e-8, depth)


def equations(x: Tensor, y: Tensor, u: Tensor, v: Tensor) -> Tensor:
    """[B, 8, 2N]: each match from (x, y) to (u, v) gives two linear equations in the eight unknowns of H - I."""
    one = torch.ones_like(x)
    zero = torch.zeros_like(x)
    for_u = [x, y, one, zero, zero, zero, -u * x, -u * y]
    for_v = [zero, zero, zero, x, y, one, -v * x, -v * y]
    return torch.cat([torch.stack(for_u, 1), torch.stack(for_v, 1)], 2)


def _zoom_and_shift(zoom: float, x: float, y: float) -> np.ndarray:
    matrix = np.diag([zoom, zoom, 1.0])
    matrix[:2, 2] = x, y
    return matrix


def fit_homography(
    points: Tensor, moved: Tensor, size: float, weight: Tensor | None = None, stiffness: float = 0.0
) -> Tensor:
    """Weighted least squares from points to moved, [B, N, 2] within about 0..size. Degenerate input stays finite.

    `weight` is [B, N], or [B, N, 2, 2] where a match is surer in one direction than in the other.
    `stiffness` holds the perspective back, so that a small cluster of points gives an affine map.
    """
    points, moved = torch.broadcast_tensors(points, moved)
    x, y = (2 * points.double() / size - 1).unbind(-1)  # in -1..1, where the equations are well conditioned
    u, v = (2 * moved.double() / size - 1).unbind(-1)

    rows = equations(x, y, u, v)  # [B, 8, 2N]
    if weight is None:
        weighted = rows
    elif weight.ndim == 2:
        weight = weight / (weight.mean(1, keepdim=True) + 1e-12)
        weighted = rows * weight.repeat(1, 2)[:, None]
    else:
        weight = weight / weight.mean((1, 2, 3), keepdim=True)
        by_u, by_v = weight.permute(2, 0, 3, 1).flatten(2)  # [B, 2N] each
        rows_u, rows_v = (half.repeat(1, 1, 2) for half in rows.chunk(2, 2))
        weighted = rows_u * by_u[:, None] + rows_v * by_v[:, None]
    ridge = constant([1e-9] * 6 + [1e-9 + stiffness] * 2, x).diag()  # pulls towards the identity
    normal_matrix = weighted @ rows.mT + ridge  # [B, 8, 8]
    shifts = torch.cat([u - x, v - y], 1)[..., None]  # [B, 2N, 1]
    solution, _ = torch.linalg.solve_ex(normal_matrix, weighted @ shifts)  # _ex: no wait for the device

    to_unit = constant(_zoom_and_shift(2 / size, -1, -1), x)
    to_pixels = constant(_zoom_and_shift(size / 2, size / 2, size / 2), x)
    change = F.pad(solution[..., 0], (0, 1)).view(-1, 3, 3)
    return to_pixels @ (change @ to_unit + to_unit)


def corner_errors(H: Tensor, truth: Tensor, corners: Tensor) -> Tensor:
    """[B]: MACE, the mean distance in pixels between where H and the truth send the corners."""
    misses = project(H, corners) - project(truth, corners)
    return misses.norm(dim=2).mean(1)


def inconsistency(both_ways: Tensor) -> Tensor:
    """How far there and back is from the identity. both_ways [2B, 3, 3] holds one direction and then the other."""
    there, back = (both_ways / both_ways[:, 2:, 2:]).chunk(2)
    identity = torch.eye(3, device=there.device)
    return (there @ back - identity).square().sum((1, 2)).mean()


def warp(image: Tensor, H: Tensor, size: Sequence[int], padding: str = "zeros") -> Tensor:
    """The image of the given size whose pixel x shows image(H x)."""
    height, width = size
    xs = torch.arange(width, device=H.device)
    ys = torch.arange(height, device=H.device)[:, None]
    per_x, per_y, origin = H[..., None, None].unbind(2)
    mapped = per_x * xs + (per_y * ys + origin)  # [B, 3, height, width]: `project`, several times faster on a grid
    depth = mapped[:, 2:]
    points = mapped[:, :2] / torch.where(depth.abs() < 1e-8, 1e-8, depth)
    images = image.expand(len(H), -1, -1, -1)
    return sample(images, points.permute(0, 2, 3, 1), padding)


def standard_grey(image: Tensor) -> Tensor:
    """RGB [B, 3, H, W] to grey [B, 1, H, W], standardised by the mean and deviation that biHomE uses."""
    red, green, blue = image[:, :3].split(1, 1)
    grey = 0.299 * red + 0.587 * green + 0.114 * blue
    return (grey - 0.443) / 0.129


def stretch(source: Sequence[int], target: Sequence[int], device: torch.device) -> Tensor:
    """[1, 3, 3] from the pixels of a `source` (height, width) to those of a `target` that shows the same."""
    x = target[1] / source[1]
    y = target[0] / source[0]
    for_x = [x, 0, (x - 1) / 2]
    for_y = [0, y, (y - 1) / 2]
    return torch.tensor([[for_x, for_y, [0, 0, 1]]], dtype=torch.float64, device=device)


def rotation(degrees: float) -> np.ndarray:
    angle = math.radians(degrees)
    cos = math.cos(angle)
    sin = math.sin(angle)
    return np.array([[cos, -sin], [sin, cos]])


def viewpoint(turn: float, tilt: float, direction: float) -> np.ndarray:
    """[2, 2]: lengthen one direction and shorten the other, keeping the area, and then turn."""
    axes = rotation(direction)
    lengths = np.diag([tilt**0.5, tilt**-0.5])
    return rotation(turn) @ axes @ lengths @ axes.T


def area_scales(H: Tensor, points: Tensor) -> Tensor:
    """[N]: by how much H [1, 3, 3] enlarges an area at each point [N, 2]. Negative where it mirrors."""
    depths = points.double() @ H[0, 2, :2] + H[0, 2, 2]
    return H[0].det() / depths**3


def is_tame(H: Tensor, points: Tensor, limit: float) -> bool:
    """Does H keep the area at each point within that factor, and unmirrored?"""
    scales = area_scales(H, points)
    return bool(((scales > 1 / limit) & (scales < limit)).all())


def view_at(corners: Tensor, pixel: Tensor | float) -> Tensor:
    """[T, 3, 3] from upright views to a photo, given their top left corners [T, 2] and a pixel's size in the photo."""
    views = torch.eye(3, dtype=torch.float64, device=corners.device).repeat(len(corners), 1, 1)
    views[:, :2, :2] *= pixel
    views[:, :2, 2] = corners + pixel / 2
    return views


def grid_over(size: Sequence[int], device: torch.device) -> Tensor:
    """[1, 64 * 64, 2]: points spread evenly over an image."""
    to_image = stretch((64, 64), size, device)
    return project(to_image, pixel_grid(64, 64, to_image).view(1, -1, 2))


def shared_points(H: Tensor, first: Sequence[int], second: Sequence[int]) -> Tensor:
    """[N, 2]: those of `grid_over` an image of the first size that H sends into one of the second."""
    grid = grid_over(first, H.device)
    return grid[within(project(H, grid), second)]


def _around(places: np.ndarray, length: int) -> slice:
    """The pixels that sampling at these places reads."""
    reach = [places.min() - 1, places.max() + 1]
    first, last = np.clip(reach, 0, length - 1).astype(int)
    return slice(first, last + 1)


class Pyramid:
    """An image that can be looked at through any homography, blurred to suit the scale."""

    def __init__(self, image: np.ndarray, device: torch.device) -> None:
        self.image = image  # uint8 [H, W, C]
        self.size = image.shape[:2]
        self.device = device
        self.levels = {0: image}  # made when needed; each has half the pixels of the one before

    def level(self, number: int) -> np.ndarray:
        if number not in self.levels:
            height, width = (math.ceil(side / 2 ** (number / 2)) for side in self.size)
            finer = self.level((number - 1) // 4 * 4)
            self.levels[number] = resize(finer, height, width)
        return self.levels[number]

    def look(self, matrices: Tensor, size: tuple[int, int], padding: str = "border") -> Tensor:
        """[B, C, height, width]: views whose pixel x shows image(H x)."""
        height, width = size
        corners = np.array([[0, width, width, 0], [0, 0, height, height], [1, 1, 1, 1]])
        views = []
        for H in matrices.cpu().numpy():
            depths = H[2] @ corners
            area = abs(np.linalg.det(H)) / max(abs(depths.mean()) ** 3, 1e-30)  # of the view's middle pixel
            image = self.level(int(math.log2(np.nan_to_num(area).clip(1, 1e8))))
            H = stretch(self.size, image.shape[:2], torch.device("cpu"))[0].numpy() @ H
            if (depths * depths[0] > 0).all():  # only what the view shows becomes floats: a photo may be huge
                xs, ys = H[:2] @ corners / depths
                rows = _around(ys, image.shape[0])
                columns = _around(xs, image.shape[1])
                image = image[rows, columns]
                H = _zoom_and_shift(1, -columns.start, -rows.start) @ H
            views.append(warp(to_tensor(image, self.device), constant(H[None], matrices), size, padding))
        return torch.cat(views)


PIECE_SIDE = 1024  # pixels: a large picture is drawn in squares of this side, to spare memory


def draw_in_pieces(draw: Callable[[Tensor, tuple[int, int]], Tensor], picture: np.ndarray, like: Tensor) -> np.ndarray:
    """Fill a uint8 picture. draw(shift, size) gives the piece [1, C, height, width] whose pixel x is its `shift` x."""
    tops = range(0, picture.shape[0], PIECE_SIDE)
    lefts = range(0, picture.shape[1], PIECE_SIDE)
    for top, left in itertools.product(tops, lefts):
        piece = picture[top : top + PIECE_SIDE, left : left + PIECE_SIDE]
        shift = constant(_zoom_and_shift(1, left, top)[None], like)
        planes = (draw(shift, piece.shape[:2])[0] * 255).round().byte()
        piece[:] = np.stack(list(planes.cpu().numpy()), 2)
    return picture


def warp_photo(image: np.ndarray, H: Tensor, size: Sequence[int]) -> np.ndarray:
    """uint8 [*size, C]: the image moved by H, and zero where it does not reach."""
    photo = Pyramid(image, H.device)
    back = torch.linalg.inv_ex(H).inverse
    picture = np.empty((*size, image.shape[2]), np.uint8)
    return draw_in_pieces(lambda shift, piece: photo.look(back @ shift, piece, "zeros"), picture, H)


def pictures_of(first: np.ndarray, second: np.ndarray, H: Tensor) -> tuple[np.ndarray, np.ndarray]:
    """`first` warped onto `second`, and an overlay: grey where they agree, magenta and green where they do not."""
    warped = warp_photo(first, H, second.shape[:2])
    return warped, np.dstack([warped[..., 1], second[..., 1], warped[..., 1]])
