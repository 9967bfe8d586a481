"""How near a picture is to its truth: MSE, PSNR, SSIM with a box or a Gaussian window, and the MSE under a mask."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor


def box_ssim(first: Tensor, second: Tensor) -> float:
    """Of two planes [1, H, W] in 0..255, with scikit-image's 7x7 uniform window."""
    window = min(7, *first.shape[1:])
    moments = torch.cat([first, second, first * first, second * second, first * second])
    moments = F.avg_pool2d(moments, (window, 1), 1)
    a, b, aa, bb, ab = F.avg_pool2d(moments, (1, window), 1)  # local means
    c1 = (0.01 * 255) ** 2
    c2 = (0.03 * 255) ** 2
    unbiased = 49 / 48  # the sample covariance of 49 pixels
    squares = a * a + b * b
    luminance = (2 * a * b + c1) / (squares + c1)
    covariance = ab - a * b
    variances = aa + bb - a * a - b * b
    structure = (2 * unbiased * covariance + c2) / (unbiased * variances + c2)
    return (luminance * structure).mean().item()


def compare(image: np.ndarray, real: np.ndarray, mask: np.ndarray, device: torch.device) -> dict[str, float]:
    """The metrics of one image, in 8-bit levels. fMSE is the squared error of the foreground alone."""
    squared = torch.zeros((), device=device)
    similarity = 0.0
    for channel in range(3):  # one at a time, to spare memory
        first = torch.tensor(image[None, ..., channel], device=device).float()
        second = torch.tensor(real[None, ..., channel], device=device).float()
        squared = squared + (first - second)[0] ** 2 / 3  # [H, W]
        similarity += box_ssim(first, second) / 3
    inside = torch.tensor(mask > 127, device=device)
    area = inside.sum().clamp(min=1)  # pixels
    mse = squared.mean().item()
    fmse = (squared[inside].sum() / area).item()
    psnr = 10 * math.log10(255**2 / max(mse, 1e-4))
    return {"mse": mse, "fmse": fmse, "psnr": psnr, "ssim": similarity}


def gaussian_ssim(first: Tensor, second: Tensor) -> Tensor:
    """With an 11x11 Gaussian window and no padding, on images in 0..1."""
    taps = min(11, *first.shape[2:])
    centre = (taps - 1) / 2
    offsets = torch.arange(taps, device=first.device, dtype=first.dtype) - centre
    variance = 1.5**2
    window = (-(offsets**2) / (2 * variance)).softmax(0)
    moments = torch.cat([first, second, first * first, second * second, first * second], 1)  # [B, 15, H, W]
    for shape in ((taps, 1), (1, taps)):
        kernel = window.view(shape).repeat(15, 1, 1, 1)
        moments = F.conv2d(moments, kernel, groups=15)
    a, b, aa, bb, ab = moments.chunk(5, 1)  # local means
    covariance = ab - a * b
    variances = aa + bb - a * a - b * b
    structure = (2 * covariance + 9e-4) / (variances + 9e-4)
    brightness = (2 * a * b + 1e-4) / (a * a + b * b + 1e-4)
    return (brightness * structure).mean()


def psnr_and_ssim(frame: Tensor, target: Tensor) -> tuple[float, float]:
    """PSNR and SSIM of a frame as it would be written, in 8 bits."""
    rounded = (frame.clamp(0, 1) * 255).round() / 255
    psnr = -10 * math.log10(F.mse_loss(rounded, target).item() + 1e-8)
    return psnr, gaussian_ssim(rounded, target).item()
