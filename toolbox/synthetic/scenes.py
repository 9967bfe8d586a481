"""Built-in scenes: textured things before sky and ground, under one light, in accelerating motion."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from toolbox.formats.images import resize

SCENE_CLASSES = ["sky", "ground", "ball", "box", "star"]
TRAIN_SEED = 0  # scene numbers start here
VAL_SEED = 1_000_000  # and here, so that the splits never meet
SKY_COLOUR = (0.5, 0.6, 0.72)  # RGB from 0 to 1, under white light
GROUND_COLOUR = (0.33, 0.35, 0.22)
THING_CORNERS = {"ball": 32, "box": 4, "star": 10}


class Layer(NamedTuple):
    picture: np.ndarray  # uint8 RGBA, square
    label: int  # index into SCENE_CLASSES
    path: np.ndarray  # [3, 3]: (x, y, angle) of the centre at time 0, its velocity and its acceleration


def texture(rng: np.random.Generator, size: int, colour: ArrayLike, roughness: float) -> np.ndarray:
    """Noise at every scale around a colour, with some sharp-edged patches. float32 [size, size, 3]."""
    noise = np.zeros((2, 2), np.float32)
    for cells in (size // 16 + 2, size // 6 + 2, size // 2, size):  # coarse to fine
        strength = (6 / cells) ** 0.5  # finer is fainter, as in photos
        noise = resize(noise, cells, cells) + rng.standard_normal((cells, cells), np.float32) * strength
    threshold = np.float32(rng.uniform(-1, 1))
    patches = np.tanh(6 * (noise - threshold))  # nearly -1 or 1
    shade = np.exp(roughness * (noise + 0.7 * patches))
    tint = rng.normal(0, 0.03, 3).astype(np.float32)
    colours = np.asarray(colour, np.float32) + patches[..., None] * tint
    return shade[..., None] * colours


def outline(rng: np.random.Generator, kind: str) -> np.ndarray:
    """Corners [N, 2] of a thing that fits the unit circle."""
    corners = THING_CORNERS[kind]
    points = np.exp(2j * np.pi * (np.arange(corners) + 0.5) / corners)  # x + iy, evenly around the circle
    if kind == "star":
        points[1::2] *= 0.55
    squash = rng.uniform(0.7, 1)
    angle = rng.uniform(0, np.pi)
    points = (points.real + 1j * points.imag * squash) * np.exp(1j * angle)
    return np.stack([points.real, points.imag], axis=1)


def draw_light(rng: np.random.Generator) -> tuple:
    """The gains of red, green and blue; a haze; and how much brighter a layer is at its right and its bottom edge."""
    exposure = rng.normal(-0.1, 0.25)
    warmth = rng.normal(0, 0.12)  # more red and less blue
    gain = np.exp([exposure + warmth, exposure, exposure - warmth]).astype(np.float32)
    return gain, rng.uniform(0, 0.12), *rng.normal(0, 0.25, 2).tolist()


def lit_cutout(surface: np.ndarray, corners: np.ndarray, light: tuple) -> np.ndarray:
    """A square texture under the light, cut to a polygon whose corners run from -1 to 1. uint8 RGBA."""
    from PIL import Image, ImageDraw

    gain, haze, rightwards, downwards = light
    side = len(surface)
    ramp = np.linspace(-1, 1, side, dtype=np.float32)
    shading = 1 + rightwards * ramp[None, :, None] + downwards * ramp[:, None, None]
    rgb = (surface * shading * gain + haze).clip(0, 1) * 255
    canvas = Image.new("L", (2 * side, 2 * side))  # drawn at twice the size, for smooth edges
    points = (corners + 1) * side
    ImageDraw.Draw(canvas).polygon(points.ravel().tolist(), fill=255)
    alpha = np.asarray(canvas.reduce(2))
    return np.dstack([rgb.astype(np.uint8), alpha])


def make_scene(seed: int, size: int) -> list[Layer]:
    """The layers of a scene `size` pixels across, back to front."""
    rng = np.random.default_rng(seed)
    light = draw_light(rng)
    typical_velocity = [size / 60, size / 60, 0.01]  # pixels, pixels and radians a frame
    typical_acceleration = [size / 500, size / 500, 0.001]
    typical_motion = np.array([typical_velocity, typical_acceleration])
    camera_motion = rng.normal(0, typical_motion) * [0.6, 0.6, 0.3]  # [2, 3]

    # Sky and ground move with the camera, and are wider than the picture so that their edges stay outside it.
    side = size * 3 // 2
    path = np.vstack([[size / 2, size / 2, 0], camera_motion])
    square = np.array([[1, 1], [-1, 1], [-1, -1], [1, -1]])  # the bottom corners first
    horizon = rng.uniform(-0.4, 0.1) + rng.normal(0, 0.05, 9)
    hills = np.stack([np.linspace(-1, 1, 9), horizon], axis=1)
    below_hills = np.vstack([hills, square[:2]])
    sky = lit_cutout(texture(rng, side, SKY_COLOUR, roughness=0.08), square, light)
    ground = lit_cutout(texture(rng, side, GROUND_COLOUR, roughness=0.25), below_hills, light)
    layers = [Layer(sky, 0, path), Layer(ground, 1, path)]  # the first two of SCENE_CLASSES

    count = rng.integers(2, 6)
    radii = rng.uniform(0.12, 0.3, count)  # as fractions of the size
    for radius in sorted(radii, reverse=True):  # large first, so none is hidden
        label = int(rng.integers(2, len(SCENE_CLASSES)))
        x, y = rng.uniform(0.15, 0.85, 2) * size
        motion = camera_motion + rng.normal(0, typical_motion)
        path = np.vstack([[x, y, 0], motion])
        colour = 0.42 + rng.normal(0, 0.04) + rng.normal(0, 0.06, 3)  # near grey, so that the light shows on it
        corners = outline(rng, SCENE_CLASSES[label])
        surface = texture(rng, round(2 * radius * size), colour, roughness=0.25)
        layers.append(Layer(lit_cutout(surface, corners, light), label, path))
    return layers


def draw_scene(layers: list[Layer], size: int, time: float = 0) -> tuple[np.ndarray, np.ndarray]:
    """The image at `time` (in frames), and the index of the layer that each pixel shows."""
    from PIL import Image

    image = Image.new("RGB", (size, size))
    owner = np.zeros((size, size), np.int32)
    for index, layer in enumerate(layers):
        x, y, angle = np.array([1, time, time**2 / 2]) @ layer.path
        cos = math.cos(angle)
        sin = math.sin(angle)
        half = len(layer.picture) / 2
        to_layer_x = (cos, sin, half - cos * x - sin * y)  # from the image's (x, y, 1)
        to_layer_y = (-sin, cos, half + sin * x - cos * y)
        affine = to_layer_x + to_layer_y
        picture = Image.fromarray(layer.picture)
        moved = picture.transform(image.size, Image.Transform.AFFINE, affine, Image.Resampling.BILINEAR)
        image.paste(moved, mask=moved)
        owner[np.asarray(moved.getchannel("A")) > 127] = index
    return np.array(image), owner
