"""A labelled micrograph as another stain or instrument would show it. A picture is float32 RGB [H, W, 3] in 0..1."""

import functools
import math
from typing import Any

import numpy as np

from toolbox.formats.images import resize

# Optical densities in red, green and blue (Ruifrok and Johnston, 2001): haematoxylin, DAB, and a grey.
NUCLEAR_STAINS = np.array([[0.65, 0.70, 0.29], [0.27, 0.57, 0.78], [0.6, 0.6, 0.6]], np.float32)
EOSIN = np.array([0.12, 0.9, 0.35], np.float32)
# Those of scikit-image's pictures that are CC0 or in the public domain, and show no cells.
PHOTOS = ("astronaut", "brick", "camera", "chelsea", "clock", "coffee", "grass", "gravel", "rocket", "text")


def as_float(values: Any) -> np.ndarray:
    return np.asarray(values, np.float32)


def log_uniform(low: float, high: float, rng: np.random.Generator) -> float:
    return math.exp(rng.uniform(math.log(low), math.log(high)))


def noise(picture: np.ndarray, grain: float, rng: np.random.Generator, stretch: float = 1) -> np.ndarray:
    """[H, W, 1] of unit spread, in blobs of about `grain` pixels that are `stretch` times as long, in any direction."""
    height, width = picture.shape[:2]
    down = np.fft.fftfreq(height)[:, None]  # cycles a pixel
    across = np.fft.rfftfreq(width)
    angle = rng.uniform(0, math.pi)
    along = stretch * (math.cos(angle) * across + math.sin(angle) * down)
    athwart = math.cos(angle) * down - math.sin(angle) * across
    white = np.fft.rfft2(rng.standard_normal((height, width)))
    damping = (1 + grain**2 * (along**2 + athwart**2)) ** 4
    field = np.fft.irfft2(white / damping, (height, width))
    return as_float((field - field.mean()) / (field.std() + 1e-9))[..., None]


def tissue(picture: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """[H, W, 1], about 1: what lies between nuclei. It has patches, fibres and grain, and clefts where it is 0."""
    patches = noise(picture, 25, rng)
    fibres = noise(picture, rng.uniform(2, 6), rng, stretch=log_uniform(1, 6, rng))
    clefts = noise(picture, rng.uniform(6, 25), rng, stretch=log_uniform(1, 3, rng))
    if rng.random() < 0.5:
        clefts = 3 * np.abs(clefts) - 2  # thin and winding, as between cells
    is_solid = (2 * clefts + rng.uniform(2, 6)).clip(0, 1)
    patches = rng.uniform(0, 0.4) * patches
    fibres = rng.uniform(0.05, 0.35) * fibres
    return is_solid * np.exp(patches + fibres)


def stain_density(picture: np.ndarray, inside: np.ndarray) -> np.ndarray:
    """[H, W, 1]: how much stain a pixel holds, whether that is bright or dark. It is about 1 on the objects."""
    grey = picture.mean(2, keepdims=True)
    if np.median(grey[inside]) < np.median(grey[~inside]):
        grey = -np.log(grey + 0.02)
    ground = np.quantile(grey, 0.05)
    density = (grey - ground).clip(min=0) / (np.median(grey[inside]) - ground + 0.01)
    return np.minimum(density, np.sqrt(density))  # a few objects are many times as bright as the rest


def restain(picture: np.ndarray, depths: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Fluorescent in any colour, or dark in stained tissue. `depths` [H, W] rise to 1 in each object's middle."""
    inside = depths > 0
    if inside.all() or not inside.any():
        return picture
    density = stain_density(picture, inside)
    depths = as_float(depths[..., None])
    mottling = rng.uniform(0, 0.35)
    grain = log_uniform(1.5, 6, rng)  # pixels
    chromatin = np.exp(mottling * noise(picture, grain, rng))
    hollow = 1 - 0.7 * rng.random() ** 2 * (2 * depths).clip(max=1)  # some nuclei are pale within their membrane
    density = density * np.where(inside[..., None], chromatin * hollow, 1)
    around = tissue(picture, rng)

    if rng.random() < 0.25:
        colour = as_float(rng.permutation([1, rng.random() ** 3, rng.random() ** 3]))
        if rng.random() < 0.4:
            colour = np.ones_like(colour)
        other_stain = rng.random() ** 4 * (1.3 - colour) * around * (1 - 0.7 * inside[..., None])
        return log_uniform(0.15, 0.8, rng) * (colour * density + 0.5 * other_stain)

    nuclear = NUCLEAR_STAINS[rng.choice(3, p=(0.8, 0.08, 0.12))] * rng.lognormal(0, 0.12, 3)
    counter = EOSIN * rng.lognormal(0, 0.25, 3)
    around = around.clip(min=0.7 * inside[..., None])  # no cleft runs through a nucleus
    haze = 0.65 * rng.random() ** 0.7 * around  # the nuclear stain also tints the rest
    absorbed = log_uniform(0.6, 2.2, rng) * nuclear * np.maximum(density, haze + 0.55 * density)
    absorbed += 1.2 * rng.random() ** 1.5 * counter * around * (1 - 0.5 * density.clip(max=1))
    return as_float(rng.uniform(0.85, 1) * np.exp(-absorbed))


def thin_out(picture: np.ndarray, instances: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """A field with one of the objects, or with none; and where the labels no longer hold."""
    from scipy.ndimage import gaussian_filter

    numbers = np.unique(instances[instances > 0])
    kept = np.zeros(instances.shape, bool)
    if len(numbers) and rng.random() < 0.5:
        kept = instances == rng.choice(numbers)
    ground = picture[instances == 0] if (instances == 0).any() else picture[0]
    level = np.median(ground, axis=0)
    opacity = (1.5 * gaussian_filter(as_float(kept), 1)).clip(max=1)[..., None]
    contrast = np.abs(picture[kept].mean(0) - level).max() if kept.any() else 0.1
    spread = contrast * log_uniform(0.02, 0.25, rng)
    grain = spread * noise(picture, log_uniform(0.5, 3, rng), rng)
    return level + opacity * (picture - level) + grain, ~kept


def degrade(picture: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """With uneven light and grainy noise, and perhaps stretched over the whole range, as a 16-bit file is."""
    spread = np.ptp(picture.mean(2))
    arches = []  # down, and across
    for side in picture.shape[:2]:
        angles = np.linspace(rng.uniform(0, 1), rng.uniform(2, 3.1), side)
        arches.append(np.sin(angles))
    vignette = as_float(np.outer(*arches))[..., None]
    shading = 4 * spread * rng.random() ** 4 * vignette
    grain = 0.1 * spread * rng.random() ** 2 * noise(picture, log_uniform(0.5, 3, rng), rng)
    picture = picture + shading + grain
    if rng.random() < 0.5 or picture.max() > 1.2:
        picture = (picture - picture.min()) / (np.ptp(picture) + 1e-6)
        floor = 0.6 * rng.random() ** 2  # a margin of zeros, elsewhere in the file, lifts the ground
        picture = floor + (1 - floor) * rng.uniform(0.4, 1) * picture
    return picture


def draw_clutter(height: int, width: int, rng: np.random.Generator) -> np.ndarray:
    """[H, W, 4], RGBA in 0..1: a flat margin where nothing was scanned, or a scale bar and its lettering."""
    from PIL import Image, ImageDraw

    levels = [0, 255, int(rng.integers(256))]
    channels = rng.choice([1, 1, 3])  # mostly a grey
    colour = tuple(rng.choice(levels, size=channels, p=(0.35, 0.5, 0.15)))
    ink = (*(3 * colour)[:3], 255)
    layer = Image.new("RGBA", (width, height), (*ink[:3], 0))
    pen = ImageDraw.Draw(layer)
    x, y = rng.integers((width, height)).tolist()
    if rng.random() < 0.5:
        pen.rectangle((0, 0, width, y // 2), ink)
        pen.rectangle((x + width // 2, 0, 2 * width, height), ink)
        degrees = rng.choice([0, 90, 180, 270, rng.uniform(0, 360)])
        turned = layer.rotate(degrees, Image.Resampling.BILINEAR)
        return as_float(turned) / 255
    size = log_uniform(5, 50, rng)  # pixels
    text = f"{rng.choice([5, 10, 20, 50, 100, 200])} um" if rng.random() < 0.5 else ""
    text = text or "".join(map(chr, rng.integers(45, 123, 8)))
    boldness = int(size * rng.uniform(0, 0.08))  # pixels
    pen.text((x, y), text, ink, font_size=size, anchor="ms", stroke_width=boldness)
    below = y + size / 2
    thickness = round(size * rng.uniform(0.1, 0.4))
    pen.line((x - 2 * size, below, x + 2 * size, below), ink, thickness)
    return as_float(layer) / 255


def add_defects(picture: np.ndarray, instances: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """What real files have and labelled sets lack. Also returns the pixels that have become background."""
    erased = np.zeros(instances.shape, bool)
    if rng.random() < 0.2:
        picture, erased = thin_out(picture, instances, rng)
    picture = degrade(picture, rng)
    if rng.random() < 0.5:
        colour, opacity = np.dsplit(draw_clutter(instances.shape[0], instances.shape[1], rng), [3])
        picture = picture + opacity * (colour - picture)
        erased |= opacity[..., 0] > 0.5
    return picture, erased


@functools.cache
def read_photo(name: str) -> np.ndarray:
    import skimage.data

    return np.atleast_3d(getattr(skimage.data, name)()) * np.ones(3, np.uint8)


def cut_photo(height: int, width: int, rng: np.random.Generator) -> np.ndarray:
    """A part of an everyday photo, at any scale, turn and colour."""
    photo = np.rot90(read_photo(rng.choice(PHOTOS)), int(rng.integers(4)))
    step = log_uniform(0.2, 1, rng) * min(photo.shape[0] / height, photo.shape[1] / width) * 0.9999
    top = rng.uniform(0, photo.shape[0] - step * height)
    left = rng.uniform(0, photo.shape[1] - step * width)
    box = (left, top, left + step * width, top + step * height)
    picture = resize(photo, height, width, box) / np.float32(255)
    picture = picture[..., rng.permutation(3)]
    gammas = rng.lognormal(0, 0.3) * rng.lognormal(0, 0.15, 3)
    picture = picture ** as_float(gammas)
    return 1 - picture if rng.random() < 0.25 else picture


def draw_photo(height: int, width: int, rng: np.random.Generator) -> np.ndarray:
    """A picture that is no micrograph. There are few photos, so parts of up to four lie over one another."""
    picture = cut_photo(height, width, rng)
    for _ in range(rng.integers(4)):
        is_covered = noise(picture, 60, rng, stretch=log_uniform(1, 8, rng)) > rng.uniform(0, 1)
        picture = np.where(is_covered, cut_photo(height, width, rng), picture)
    saturation = rng.random() ** 0.5
    return saturation * picture + (1 - saturation) * picture.mean(2, keepdims=True)
