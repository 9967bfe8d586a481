"""Looking at whole photos through homographies, and comparing their fine detail, with no network.

Points are (x, y) with pixel centres on the integers. Sizes are (height, width). Matrices are [B, 3, 3] float64.
A view is a small image resampled from a photo, given by the matrix from its pixels to the photo's.
H maps the pixels of the `near` photo, in whose frame the work is done, to those of the `far` one.
"""

import itertools
import math
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

import models
from models import box_blur, constant, project, within, zoom_and_shift
from toolbox.formats.images import resize

PIECE_SIDE = 1024  # pixels: a large picture is drawn in squares of this side, to spare memory
GRID = 64  # points along each side of `grid_over`
CPU = torch.device("cpu")


def side_of(size: Sequence[float]) -> float:
    """The side of a square of the same area; of a long strip, a third of its length."""
    return max(math.sqrt(size[0] * size[1]), max(size) / 3)


def whole_cells(height: float, width: float) -> tuple[int, int]:
    """The nearest size that the matcher's cells fill, with at least two of them each way."""
    return 8 * max(round(height / 8), 2), 8 * max(round(width / 8), 2)


def identity(device: torch.device) -> Tensor:
    return torch.eye(3, dtype=torch.float64, device=device)[None]


def view_at(corners: Tensor, pixel: Tensor | float) -> Tensor:
    """[T, 3, 3] from upright views to a photo, given their top left corners [T, 2] and a pixel's size in the photo."""
    views = identity(corners.device).repeat(len(corners), 1, 1)
    views[:, :2, :2] *= pixel
    views[:, :2, 2] = corners + pixel / 2
    return views


def stretch(source: Sequence[int], target: Sequence[int], device: torch.device = CPU) -> Tensor:
    """[1, 3, 3] from the pixels of a `source` (height, width) to those of a `target` that shows the same."""
    pixel = torch.tensor(np.divide(target[::-1], source[::-1]), device=device)
    return view_at(constant([[-0.5, -0.5]], pixel), pixel)


def area_scales(H: Tensor, points: Tensor) -> Tensor:
    """[N]: by how much H [1, 3, 3] enlarges an area at each point [N, 2]. Negative where it mirrors."""
    depths = points.double() @ H[0, 2, :2] + H[0, 2, 2]
    return H[0].det() / depths**3


def grid_over(size: Sequence[int], device: torch.device) -> Tensor:
    """[1, GRID * GRID, 2]: points spread evenly over an image."""
    to_image = stretch((GRID, GRID), size, device)
    return project(to_image, models.pixel_grid(GRID, GRID, to_image).view(1, -1, 2))


def shared_points(H: Tensor, first: Sequence[int], second: Sequence[int]) -> Tensor:
    """[N, 2]: those of `grid_over` an image of the first size that H sends into one of the second."""
    grid = grid_over(first, H.device)
    return grid[within(project(H, grid), second)]


def warp_with_alpha(image: Tensor, H: Tensor, size: tuple[int, int], padding: str) -> Tensor:
    """A colour of an RGBA image counts as far as it shows, so what is transparent leaves no fringe."""
    if image.shape[1] < 4:
        return models.warp(image, H, size, padding)
    image[:, :3] *= image[:, 3:]
    warped = models.warp(image, H, size, padding)
    warped[:, :3] /= warped[:, 3:].clamp(min=1e-6)
    return warped


class Pyramid:
    """An image that can be looked at through any homography, blurred to suit the scale."""

    def __init__(self, image: np.ndarray, device: torch.device = CPU) -> None:
        self.image = image  # uint8 [H, W, C] or [H, W]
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
            area = np.nan_to_num(area).clip(1, 1e8)
            image = np.atleast_3d(self.level(int(math.log2(area))))
            H = stretch(self.size, image.shape[:2])[0].numpy() @ H
            if (depths * depths[0] > 0).all():  # only what the view shows becomes floats: a photo may be huge
                places = H[:2] @ corners / depths
                reach = [places.min(1) - 1, places.max(1) + 1]
                last_pixel = np.subtract(image.shape[1::-1], 1)
                (left, top), (right, bottom) = np.clip(reach, 0, last_pixel).astype(int)
                image = image[top : bottom + 1, left : right + 1]
                H = np.array(zoom_and_shift(1, -left, -top)) @ H
            pixels = models.to_tensor(image, self.device)
            views.append(warp_with_alpha(pixels, constant(H[None], matrices), size, padding))
        return torch.cat(views)

    def squeezed(self, size: tuple[int, int]) -> Tensor:
        """[1, C, *size]: the whole image."""
        return self.look(stretch(size, self.size, self.device), size)


def warp_photo(image: np.ndarray, H: np.ndarray, size: Sequence[int]) -> np.ndarray:
    """uint8 [*size, C]: the image moved by H [3, 3], and zero where it does not reach."""
    photo = Pyramid(image)
    back = np.linalg.inv(H)
    height, width = size
    picture = np.empty((height, width, np.atleast_3d(image).shape[2]), np.uint8)
    for top, left in itertools.product(range(0, height, PIECE_SIDE), range(0, width, PIECE_SIDE)):
        piece = picture[top : top + PIECE_SIDE, left : left + PIECE_SIDE]
        view = torch.tensor(back @ zoom_and_shift(1, left, top))[None]
        planes = photo.look(view, piece.shape[:2], "zeros")[0]
        planes = (planes * 255).round().byte()
        piece[:] = np.stack(list(planes.numpy()), 2)
    return picture


def shows_detail(images: Tensor, stride: int) -> Tensor:
    """[B, N]: the cells with more than smooth shading around them. Blank ones match anywhere, and prove nothing."""
    grey = images.mean(1, keepdim=True)
    along_x = grey[..., 1:-1, :].diff(2, dim=3)
    along_y = grey[..., 1:-1].diff(2, dim=2)
    curvature = F.pad(along_x.abs() + along_y.abs(), (1, 1, 1, 1))
    detail = F.avg_pool2d(curvature, 2 * stride, stride, padding=stride // 2).flatten(1)
    enough = (0.6 * detail.mean(1, keepdim=True)).clamp(max=3 / 255)  # three grey levels, or less in a faint image
    return detail >= enough


def likeness(fixed: Tensor, moving: Tensor, where: Tensor | float = 1.0) -> float:
    """The correlation of two images' fine detail, in -1..1. `where` [H * W] marks the pixels that count."""
    greys = models.standard_grey(torch.cat([fixed, moving]))
    details = greys - box_blur(greys, 15)
    first, second = details.flatten(1) * where
    return F.cosine_similarity(first, second, dim=0).item()


def follows_frame(near: Pyramid, far: Pyramid, H: Tensor) -> bool:
    """Do two pictures share a frame that stays in place, while H fails to explain what has changed inside it?

    Such frames are the bars of a scrolled page, a watermark, and the rim of an eyepiece.
    """
    size = (384, 384)
    view = stretch(size, near.size, near.device)
    of_far = far.look(torch.cat([view, H @ view]), size)  # in place, and through H
    images = torch.cat([near.look(view, size), of_far])
    greys = box_blur(images.mean(1, keepdim=True), 3)  # without most of the noise
    blocks = F.unfold(greys, 16, stride=16)  # [3, pixels of a block, blocks]
    energy = blocks[0].var(0) + blocks[1:].var(1)
    in_place, through_H = (blocks[0] - blocks[1:]).var(1) / energy  # 0 if alike, 1 if unrelated
    shown = energy[0] > (4 / 255) ** 2
    changed = shown & (in_place > 0.3)
    frame = shown & (in_place < 0.002)
    if frame.sum() < 8 or changed.sum() < shown.sum() / 3:
        return False
    centres = models.cell_centres(greys[..., ::16, ::16], 16)
    reached = within(project(H @ view, centres), far.size)[0]
    return bool(through_H[changed & reached].nanmedian() > 0.3)


def spectrum_of(photo: Pyramid, view: Tensor, size: tuple[int, int], padded: list[int]) -> Tensor:
    """Of the detail in a view, a little whitened: that sharpens peaks, but more would hide what repeats."""
    detail = models.even_contrast(photo.look(view, size).mean(1, keepdim=True))
    coarse = detail[..., ::4, ::4]
    shown = within(project(view, models.cell_centres(coarse, 4)), photo.size).view(coarse.shape)
    detail = detail * models.resize_maps(shown.float(), size)
    spectrum = torch.fft.rfft2(detail[0, 0], padded)
    strength = spectrum.real.hypot(spectrum.imag) + 1e-6
    whitened = spectrum / strength.sqrt().sqrt()
    return whitened / (strength * strength.sqrt()).mean().sqrt()  # of unit power


def best_shifts(near: Pyramid, far: Pyramid, H: Tensor, extent: Sequence[int], fraction: float = 0) -> list[Tensor]:
    """Correlate `near`, within `extent`, with what H lays on it, at every shift at once.

    Returns up to two other answers than H, which stand out from chance and reach that fraction of H's score.
    """
    pixel = max(side_of(extent) / 400, 1)
    height, width = size = whole_cells(extent[0] / pixel, extent[1] / pixel)
    view = view_at(constant([[-0.5, -0.5]], H), pixel)
    padded = [64 * math.ceil(length / 32) for length in size]  # doubled, so that no shift wraps round
    fixed = spectrum_of(near, view, size, padded)
    moving = spectrum_of(far, H @ view, size, padded)
    sums = torch.fft.irfft2(fixed.conj() * moving, padded)
    sums = sums.roll(size, (0, 1))[: 2 * height, : 2 * width]  # no shift: the middle

    # Chance grows with the root of the overlap, so a narrow overlap is not held against a shift.
    overlap = torch.outer(torch.bartlett_window(2 * height), torch.bartlett_window(2 * width))
    scores = sums.cpu() * (height * width / overlap.clamp(min=0.05)).sqrt()
    own = scores[height - 1 : height + 2, width - 1 : width + 2].abs().max()

    highest = F.pad(scores, (3, 3, 3, 3))  # within three pixels, along one axis at a time
    for axis in (0, 1):
        highest = highest.unfold(axis, 7, 1).amax(2)
    is_peak = (scores == highest) & (scores > max(fraction * own.item(), 30))  # unrelated photos reach about 20
    is_peak[height - 3 : height + 4, width - 3 : width + 4] = False  # H itself
    best = scores[is_peak].argsort(descending=True)[:2]
    shifts = pixel * (is_peak.nonzero()[best].numpy() - size)
    return [H @ constant(zoom_and_shift(1, x, y), H) for y, x in shifts]


def enlarged_points(photo: Pyramid) -> Pyramid | None:
    """Of a photo of nothing but bright points, such as stars: those alone, large enough to show in a small view."""
    shrink = min(400 / side_of(photo.size), 1)
    size = whole_cells(shrink * photo.size[0], shrink * photo.size[1])
    grey = photo.squeezed(size).mean(1, keepdim=True)
    detail = grey - models.local_mean(grey)
    noise = 6 * detail[..., ::3, ::3].abs().median() + 0.5 / 255  # four standard deviations
    busy_share = (detail.abs() > noise).float().mean()
    if busy_share > 0.03 or detail.max() < 3 * noise:
        return None
    points = (detail - noise).relu()
    for _ in range(2):
        points = F.avg_pool2d(points, 11, stride=1, padding=5)
    points = (points / points.max()).sqrt()  # so that the faint ones count too
    return Pyramid(resize(models.to_image(points), *photo.size), photo.device)
