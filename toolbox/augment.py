"""Random changes to a picture and its labels: turns, pasted objects, crops and exposure."""

import math

import numpy as np


def turn_at_random(image: np.ndarray, ids: np.ndarray, rng: np.random.Generator, turns: bool) -> tuple:
    """Mirrored or not; with `turns`, in any of the eight ways to lay a picture down."""
    mirror, upside_down, transpose = rng.random(3) < 0.5
    if mirror:
        image = image[:, ::-1]
        ids = ids[:, ::-1]
    if turns and upside_down:
        image = image[::-1]
        ids = ids[::-1]
    if turns and transpose:
        image = image.swapaxes(0, 1)
        ids = ids.T
    return image, ids


def _shift_against(pixels: np.ndarray, host: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """The (dy, dx) that lays pixels [N, 2] against a random side of host [M, 2], and a little over it."""
    angle = rng.uniform(0, 2 * math.pi)
    way = np.array([math.sin(angle), math.cos(angle)])  # from the host to the copy
    smaller = min(len(pixels), len(host))
    overlap = rng.uniform(0.1, 0.6) * math.sqrt(smaller)  # pixels
    host_front = host[(host @ way).argmax()]
    own_back = pixels[(pixels @ way).argmin()]
    shift = host_front - own_back - overlap * way
    return shift.round().astype(int)


def paste_objects(drawn: tuple, donor: tuple, rng: np.random.Generator, share: float) -> tuple[np.ndarray, ...]:
    """Another view's objects, most of them laid against this one's: a few labels show too few that touch."""
    image, classes, instances = (part.copy() for part in drawn)
    source_image, source_classes, source = donor
    hosts = np.setdiff1d(instances, [-1, 0])
    cut = np.union1d(source[[0, -1]], source[:, [0, -1]])  # by the view's edge
    whole = np.setdiff1d(source[source > 0], cut)
    count = rng.integers(2, int(5 + share * len(hosts))) if len(whole) else 0
    for _ in range(count):
        pixels = np.argwhere(source == rng.choice(whole))  # [N, 2]: (y, x)
        host = rng.integers(instances.shape, size=(1, 2))  # anywhere
        if len(hosts) and rng.random() < 2 / 3:
            host = np.argwhere(drawn[2] == rng.choice(hosts))
        places = pixels + _shift_against(pixels, host, rng)
        in_view = ((places >= 0) & (places < instances.shape)).all(1)
        origin = tuple(pixels[in_view].T)
        target = tuple(places[in_view].T)

        numbers = instances.clip(min=0)
        areas = np.bincount(numbers.ravel())
        hidden = np.bincount(numbers[target], minlength=len(areas))
        if (hidden <= areas / 2)[1:].all():  # no object may vanish
            image[target] = source_image[origin]
            classes[target] = source_classes[origin]
            instances[target] = len(areas)
    return image, classes, instances


def corner_near_outline(depths: np.ndarray, size: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """The (top, left) of a crop around the first of some random pixels that is near an outline, if any is."""
    pixels = rng.integers(depths.shape, size=(8, 2))
    depth = depths[*pixels.T]
    is_near = (depth > 0) & (depth < 0.3)
    corner = pixels[is_near.argmax()] - rng.integers(size)
    return corner.clip(0, depths.shape - size)


def vary_exposure(image: np.ndarray, rng: np.random.Generator, amount: float) -> np.ndarray:
    """As another instrument would record it: another gamma, gain, black level and noise."""
    gamma = math.exp(0.15 * amount * rng.uniform(-1, 1))
    levels = (image / np.float32(255)) ** gamma
    gain = math.exp(amount * rng.uniform(-0.8, 1.6))
    brightest = max(float(levels.max()), 0.01)
    levels *= min(gain, max(1.2 / brightest, 1))  # little of it burns out
    black = 0.2 * amount * rng.random() ** 3  # this and the noise are mostly slight
    noise = 0.1 * amount * rng.random() ** 3 * float(levels.max())
    grain = rng.standard_normal((*image.shape[:2], 1), np.float32)
    levels = black + (1 - black) * levels + noise * grain
    return (255 * levels).round().clip(0, 255).astype(np.uint8)


def draw_jitter(rng: np.random.Generator, amount: float) -> np.ndarray:
    changes = amount * rng.uniform(-1, 1, 4)  # brightness, contrast, saturation and hue
    changes[3] *= 0.25
    return changes.astype(np.float32)
