"""Looking at whole photos through homographies, and comparing their fine detail, with no network.

Points are (x, y) with pixel centres on the integers. Sizes are (height, width). Matrices are [B, 3, 3] float64.
"""

import itertools
import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from models import (
    cell_centres,
    constant,
    even_contrast,
    local_mean,
    pixel_grid,
    project,
    resize_maps,
    to_image,
    to_tensor,
    warp,
    within,
    zoom_and_shift,
)
from toolbox.formats.images import resize

PIECE_SIDE = 1024  # pixels: a large picture is drawn in squares of this side, to spare memory
GRID = 64  # points along each side of `grid_over`


def side_of(size: Sequence[float]) -> float:
    """The side of a square of the same area; of a long strip, a third of its length."""
    return max(math.sqrt(size[0] * size[1]), max(size) / 3)


def whole_cells(height: float, width: float) -> tuple[int, int]:
    """The nearest size that the matcher's cells fill, with at least two of them each way."""
    return 8 * max(round(height / 8), 2), 8 * max(round(width / 8), 2)


def stretch(source: Sequence[int], target: Sequence[int], device: torch.device) -> Tensor:
    """[1, 3, 3] from the pixels of a `source` (height, width) to those of a `target` that shows the same."""
    x = target[1] / source[1]
    y = target[0] / source[0]
    for_x = [x, 0, (x - 1) / 2]
    for_y = [0, y, (y - 1) / 2]
    return torch.tensor([[for_x, for_y, [0, 0, 1]]], dtype=torch.float64, device=device)


def view_at(corners: Tensor, pixel: Tensor | float) -> Tensor:
    """[T, 3, 3] from upright views to a photo, given their top left corners [T, 2] and a pixel's size in the photo."""
    views = torch.eye(3, dtype=torch.float64, device=corners.device).repeat(len(corners), 1, 1)
    views[:, :2, :2] *= pixel
    views[:, :2, 2] = corners + pixel / 2
    return views


def area_scales(H: Tensor, points: Tensor) -> Tensor:
    """[N]: by how much H [1, 3, 3] enlarges an area at each point [N, 2]. Negative where it mirrors."""
    depths = points.double() @ H[0, 2, :2] + H[0, 2, 2]
    return H[0].det() / depths**3


def grid_over(size: Sequence[int], device: torch.device) -> Tensor:
    """[1, GRID * GRID, 2]: points spread evenly over an image."""
    to_image = stretch((GRID, GRID), size, device)
    return project(to_image, pixel_grid(GRID, GRID, to_image).view(1, -1, 2))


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
                H = np.array(zoom_and_shift(1, -columns.start, -rows.start)) @ H
            views.append(warp(to_tensor(image, self.device), constant(H[None], matrices), size, padding))
        return torch.cat(views)


def draw_in_pieces(draw: Callable[[Tensor, tuple[int, int]], Tensor], picture: np.ndarray, like: Tensor) -> np.ndarray:
    """Fill a uint8 picture. draw(shift, size) gives the piece [1, C, height, width] whose pixel x is its `shift` x."""
    tops = range(0, picture.shape[0], PIECE_SIDE)
    lefts = range(0, picture.shape[1], PIECE_SIDE)
    for top, left in itertools.product(tops, lefts):
        piece = picture[top : top + PIECE_SIDE, left : left + PIECE_SIDE]
        shift = constant([zoom_and_shift(1, left, top)], like)
        planes = (draw(shift, piece.shape[:2])[0] * 255).round().byte()
        piece[:] = np.stack(list(planes.cpu().numpy()), 2)
    return picture


def warp_photo(image: np.ndarray, H: Tensor, size: Sequence[int]) -> np.ndarray:
    """uint8 [*size, C]: the image moved by H, and zero where it does not reach."""
    photo = Pyramid(image, H.device)
    back = torch.linalg.inv_ex(H).inverse
    picture = np.empty((*size, image.shape[2]), np.uint8)
    return draw_in_pieces(lambda shift, piece: photo.look(back @ shift, piece, "zeros"), picture, H)


def shows_detail(images: Tensor, stride: int) -> Tensor:
    """[B, N]: the cells with more than smooth shading around them. Blank ones match anywhere, and prove nothing."""
    grey = images.mean(1, keepdim=True)
    along_x = grey[..., 1:-1, :].diff(2, dim=3)
    along_y = grey[..., 1:-1].diff(2, dim=2)
    curvature = F.pad(along_x.abs() + along_y.abs(), (1, 1, 1, 1))
    detail = F.avg_pool2d(curvature, 2 * stride, stride, padding=stride // 2).flatten(1)
    enough = (0.6 * detail.mean(1, keepdim=True)).clamp(max=3 / 255)  # three grey levels, or less in a faint image
    return detail >= enough


def _spectrum(photo: Pyramid, view: Tensor, size: tuple[int, int], padded: list[int]) -> Tensor:
    """Of the detail in a view, a little whitened: that sharpens peaks, but more would hide what repeats."""
    detail = even_contrast(photo.look(view, size).mean(1, keepdim=True))
    coarse = detail[..., ::4, ::4]
    shown = within(project(view, cell_centres(coarse, 4)), photo.size).view(coarse.shape)
    detail = detail * resize_maps(shown.float(), size)
    spectrum = torch.fft.rfft2(detail[0, 0], padded)
    strength = spectrum.real.hypot(spectrum.imag) + 1e-6
    whitened = spectrum / strength.sqrt().sqrt()
    return whitened / (strength * strength.sqrt()).mean().sqrt()  # of unit power


def _near(y: int, x: int, radius: int) -> tuple[slice, slice]:
    rows = slice(max(y - radius, 0), y + radius + 1)
    columns = slice(max(x - radius, 0), x + radius + 1)
    return rows, columns


def best_shifts(
    near: Pyramid, far: Pyramid, H: Tensor, extent: Sequence[int], side: int
) -> tuple[float, list[tuple[float, Tensor]]]:
    """Correlate `near`, within `extent` and in a view of that side, with what H lays on it, at every shift at once.

    Returns the score of H, and the score and matrix of the two best other answers that stand out from chance.
    """
    pixel = max(side_of(extent) / side, 1)
    height, width = size = whole_cells(extent[0] / pixel, extent[1] / pixel)
    view = view_at(constant([[-0.5, -0.5]], H), pixel)
    padded = [64 * math.ceil(length / 32) for length in size]  # doubled, so that no shift wraps round
    fixed = _spectrum(near, view, size, padded)
    moving = _spectrum(far, H @ view, size, padded)
    sums = torch.fft.irfft2(fixed.conj() * moving, padded)
    sums = sums.roll(size, (0, 1))[: 2 * height, : 2 * width]  # no shift: the middle

    # Chance grows with the root of the overlap, so a narrow overlap is not held against a shift.
    down = torch.bartlett_window(2 * height, device=H.device)
    across = torch.bartlett_window(2 * width, device=H.device)
    overlap = (down[:, None] * across).clamp(min=0.05)
    scores = sums * (height * width / overlap).sqrt()
    own = scores[_near(height, width, 1)].abs().max().item()
    left = scores.clone()
    shifts = []
    y, x = size
    for _ in range(4):
        left[_near(y, x, 3)] = 0  # around the last one
        y = int(left.amax(1).argmax())
        x = int(left[y].argmax())
        score = scores[y, x].item()
        is_peak = score == scores[_near(y, x, 3)].max()  # not the slope of a wide one
        if is_peak and score > 30:  # unrelated photos reach about 20
            shift = zoom_and_shift(1, pixel * (x - width), pixel * (y - height))
            shifts.append((score, H @ constant(shift, H)))
    return own, shifts[:2]


def enlarged_points(photo: Pyramid, side: int) -> Pyramid | None:
    """Of a photo of nothing but bright points, such as stars: those alone, large enough to show in a small view."""
    shrink = min(side / side_of(photo.size), 1)
    size = whole_cells(shrink * photo.size[0], shrink * photo.size[1])
    view = stretch(size, photo.size, photo.device)
    grey = photo.look(view, size).mean(1, keepdim=True)
    detail = grey - local_mean(grey)
    noise = 6 * detail[..., ::3, ::3].abs().median() + 0.5 / 255  # four standard deviations
    busy_share = (detail.abs() > noise).float().mean()
    if busy_share > 0.03 or detail.max() < 3 * noise:
        return None
    points = (detail - noise).relu()
    for _ in range(2):
        points = F.avg_pool2d(points, 11, stride=1, padding=5)
    points = (points / points.max()).sqrt()  # so that the faint ones count too
    return Pyramid(resize(to_image(points), *photo.size), photo.device)
