"""Changes of colour that make a composite of a photo: another camera, or another object's colours."""

import math

import numpy as np
import torch
from torch import Tensor

from toolbox.tensors import constant, to_float

RGB_TO_YCBCR = np.array(
    [
        [0.299, 0.587, 0.114],
        [-0.169, -0.331, 0.5],
        [0.5, -0.419, -0.081],
    ]
)
GAMMA = 2.2  # pixel values are about light ** (1 / GAMMA)
CAMERA_SPREADS = {  # how far two cameras' pictures of one thing lie apart, as standard deviations
    "exposure": 0.7,  # stops
    "warmth": 0.22,  # log gain of red light, and of blue the other way; tungsten to daylight is about 0.45
    "green": 0.1,  # log gain of green light
    "gamma": 0.17,  # log of the tone curve's exponent
    "contrast": 0.3,  # of an S-curve
    "black": 0.02,  # flare, or crushed shadows
    "saturation": 0.15,  # log factor
}
CHANNEL_SPREAD = 0.25  # each channel's gamma and black level stray by this share of those spreads


def draw_camera(rng: np.random.Generator, severity: float) -> np.ndarray:
    """The settings [7, 3] of `change_camera`, for each channel."""
    settings = rng.standard_normal((len(CAMERA_SPREADS), 1)).repeat(3, 1)
    for name in ("gamma", "black"):
        settings[list(CAMERA_SPREADS).index(name)] += CHANNEL_SPREAD * rng.standard_normal(3)
    spreads = np.array(list(CAMERA_SPREADS.values()))[:, None]
    return (severity * spreads * settings).astype(np.float32)


def change_camera(image: Tensor, settings: Tensor) -> Tensor:
    """Colours [B, 3, H, W] as a camera with other settings [B, 7, 3] would have recorded them."""
    exposure, warmth, green, gamma, contrast, black, saturation = settings[..., None, None].unbind(1)
    red_to_blue = constant([1, 0, -1], image).view(3, 1, 1)
    green_to_magenta = constant([-0.5, 1, -0.5], image).view(3, 1, 1)
    log_gain = math.log(2) * exposure + warmth * red_to_blue + green * green_to_magenta
    image = (image * (log_gain / GAMMA).exp()).clamp(max=1)
    image = raise_to(image, gamma.exp())
    image = image + contrast * image * (1 - image) * (2 * image - 1)
    image = image + black * (1 - image)
    grey = image.mean(1, keepdim=True)
    return grey.lerp(image, saturation.exp()).clamp(0, 1)


def masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    """[B, C, H, W] to [B, C, 1, 1]."""
    total = (values * mask).sum((2, 3), keepdim=True)
    area = mask.sum((2, 3), keepdim=True)
    return total / (area + 1e-6)


def colour_moments(image: Tensor, mask: Tensor, basis: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and the deviation [B, 3, 1] of the colours under a mask, along the axes of basis [B, 3, 3]."""
    channels = (basis @ image.flatten(2)).view_as(image)
    mean = masked_mean(channels, mask)
    variance = masked_mean((channels - mean) ** 2, mask)
    return mean[..., 0], (variance[..., 0] + 1e-4).sqrt()


def transfer_colours(real: Tensor, mask: Tensor, batch: dict[str, Tensor]) -> Tensor:
    """Give the foreground the mean and deviation of the donor's, channel by channel, in RGB or YCbCr.

    `batch` holds donor and donor_mask (uint8), in_ycbcr, and a limit on the root mean square change.
    """
    in_ycbcr = batch["in_ycbcr"][:, None, None]
    identity = constant(np.eye(3), real)
    into = torch.where(in_ycbcr, constant(RGB_TO_YCBCR, real), identity)  # [B, 3, 3]
    back = torch.where(in_ycbcr, constant(np.linalg.inv(RGB_TO_YCBCR), real), identity)

    some = np.s_[..., ::2, ::2]  # statistics need only a quarter of the pixels
    mean, spread = colour_moments(real[some], mask[some], into)
    donor = to_float(batch["donor"])
    new_mean, new_spread = colour_moments(donor, to_float(batch["donor_mask"]), into)
    gain = (new_spread / spread).clamp(0.4, 2.5)
    matrix = back @ ((gain - 1) * into)  # [B, 3, 3]
    offset = back @ (new_mean - gain * mean)  # [B, 3, 1]
    change = (matrix @ real.flatten(2) + offset).view_as(real)

    squared = masked_mean(change[some] ** 2, mask[some])
    size = squared.mean(1, keepdim=True).sqrt()  # [B, 1, 1, 1]
    limit = batch["limit"].view_as(size)
    share = (limit / (size + 1e-6)).clamp(max=1)
    return (real + change * share).clamp(0, 1)


def raise_to(image: Tensor, exponent: Tensor) -> Tensor:
    return ((image + 1e-9).log() * exponent).exp()  # faster than pow


def _apply_curves(colours: np.ndarray, before: np.ndarray, after: np.ndarray) -> np.ndarray:
    """Colours [..., 3] through a curve for each channel, which leads from the levels `before` to `after` [N, 3]."""
    channels = np.moveaxis(colours, -1, 0)
    curved = map(np.interp, channels, before.T, after.T)
    return np.stack(list(curved), -1)


def match_histogram(colours: np.ndarray, levels: np.ndarray, donor: np.ndarray, limit: float) -> np.ndarray:
    """Move uint8 colours, whose quantiles are `levels` [N, 3], towards a donor's, by `limit` (0..1) at most."""
    change = _apply_curves(colours, levels, donor) - colours
    size = np.sqrt(np.mean(change**2)) / 255
    share = min(limit / (size + 1e-6), 1)
    return (colours + change * share).round().astype(np.uint8)


def retouch(colours: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """uint8 colours as another retoucher would leave them: a free tone curve, split toning, and other saturation."""
    bends = rng.normal(0, 0.2, (6, 1))  # of the log slope, from one sixth of the range to the next
    bends = bends + rng.normal(0, 0.04, (6, 3))  # each channel strays a little
    slopes = np.exp(bends.cumsum(0))
    curves = np.insert(slopes.cumsum(0), 0, 0, axis=0)  # [7, 3], rising from 0
    knots = np.linspace([0, 0, 0], 255, 7)
    toned = _apply_curves(colours, knots, 255 * curves / curves[-1])
    grey = toned.mean(-1, keepdims=True)
    saturation = rng.lognormal(-0.1, 0.3)
    retouched = grey + (toned - grey) * saturation
    return retouched.clip(0, 255).round().astype(np.uint8)
