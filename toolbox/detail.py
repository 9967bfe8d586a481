"""A photo's fine detail, with no network: where it is, and at which shifts it agrees with another's."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from toolbox.geometry import Pyramid, cell_centres, project, standard_grey, stretch, view_at, within
from toolbox.images import resize
from toolbox.tensors import constant, resize_maps, to_image


def side_of(size: Sequence[float]) -> float:
    """The side of a square of the same area; of a long strip, a third of its length."""
    return max(math.sqrt(size[0] * size[1]), max(size) / 3)


def whole_cells(length: float) -> int:
    return 8 * max(round(length / 8), 2)


def shows_detail(images: Tensor, stride: int) -> Tensor:
    """[B, N]: the cells with more than smooth shading around them. Blank ones match anywhere, and prove nothing."""
    grey = images.mean(1, keepdim=True)
    along_x = grey[..., 1:-1, :].diff(2, dim=3)
    along_y = grey[..., 1:-1].diff(2, dim=2)
    curvature = F.pad(along_x.abs() + along_y.abs(), (1, 1, 1, 1))
    detail = F.avg_pool2d(curvature, 2 * stride, stride, padding=stride // 2).flatten(1)
    enough = (0.6 * detail.mean(1, keepdim=True)).clamp(max=3 / 255)  # three grey levels, or less in a faint image
    return detail >= enough


def local_mean(images: Tensor) -> Tensor:
    """Over about 40 pixels."""
    coarse = F.avg_pool2d(images, 8, ceil_mode=True)
    return resize_maps(F.avg_pool2d(coarse, 5, stride=1, padding=2, count_include_pad=False), images.shape[2:])


def even_contrast(images: Tensor) -> Tensor:
    """Without shading, and with faint parts strengthened: in a whole photo, one bright window would drown the rest."""
    detail = images - local_mean(images)
    contrast = local_mean(detail.abs().mean(1, keepdim=True))
    return detail / (contrast + 0.3 * contrast.mean((2, 3), keepdim=True) + 1e-3)


def detail_agreement(fixed: Tensor, warped: Tensor) -> float:
    """The correlation of two patches [1, 3, H, W], less their blurs."""
    greys = standard_grey(torch.cat([fixed, warped]))
    blurred = F.avg_pool2d(greys, 15, stride=1, padding=7, count_include_pad=False)
    details = (greys - blurred).flatten(1)
    return F.cosine_similarity(details[0], details[1], dim=0).item()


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
    height = whole_cells(extent[0] / pixel)
    width = whole_cells(extent[1] / pixel)
    size = (height, width)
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
            shift = torch.eye(3).to(H)
            shift[0, 2] = pixel * (x - width)
            shift[1, 2] = pixel * (y - height)
            shifts.append((score, H @ shift))
    return own, shifts[:2]


def enlarged_points(photo: Pyramid, side: int) -> Pyramid | None:
    """Of a photo of nothing but bright points, such as stars: those alone, large enough to show in a small view."""
    shrink = min(side / side_of(photo.size), 1)
    size = (whole_cells(shrink * photo.size[0]), whole_cells(shrink * photo.size[1]))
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
