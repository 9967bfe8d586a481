"""A second renderer of the MoSS rig, which shares no code with the simulator: constant curvature, and one look."""

import functools
import math
from collections.abc import Sequence

import numpy as np

CURVE_POINTS = 51
# The camera of the MoSS data sets. It sees a point p of the base's frame at MOSS_ROTATION @ p + MOSS_SHIFT.
MOSS_CROP = (397, 68, 909, 580)  # the published crop: left, top, right, bottom
MOSS_ROTATION = np.array(
    [
        [-0.050404, 0.223569, -0.973384],
        [0.949343, 0.313411, 0.022826],
        [0.310173, -0.922925, -0.228041],
    ]
)
MOSS_SHIFT = np.array([0.156329, -0.042987, 0.598890])  # metres
MOSS_FOCAL = 885.82  # pixels
MOSS_CENTRE = np.array([635.25, 356.62])  # the principal point: x, y
MOSS_LENGTH = 0.25  # of the robot, in metres
MOSS_RADIUS = 0.01


def robot_curve(bends: Sequence[float], directions: Sequence[float], points: int = CURVE_POINTS) -> np.ndarray:
    """[points, 3] in metres: two segments of 125 mm and constant curvature. Straight, the robot lies along +z."""
    along = np.linspace(0, 1, points // 2 + 1)[1:]  # share of a segment
    curve = np.zeros((1, 3))
    frame = np.eye(3)  # the axes at the end of the curve so far
    for bend, direction in zip(bends, directions):
        cos = math.cos(direction)
        sin = math.sin(direction)
        angle = bend * along
        sideways = along * angle / 2 * np.sinc(angle / 2 / np.pi) ** 2  # (1 - cos(angle)) / bend, safe at 0
        forwards = along * np.sinc(angle / np.pi)  # sin(angle) / bend
        arc = MOSS_LENGTH / 2 * np.stack([sideways * cos, sideways * sin, forwards], 1)
        curve = np.vstack([curve, curve[-1] + arc @ frame.T])
        cross = np.array([[0, 0, cos], [0, 0, sin], [-cos, -sin, 0]])  # the cross product with the bend's axis
        turn = np.eye(3) + math.sin(bend) * cross + (1 - math.cos(bend)) * cross @ cross  # Rodrigues' formula
        frame = frame @ turn
    return curve


def random_robot(seed: int, points: int = CURVE_POINTS) -> np.ndarray:
    """Each segment bends by up to 60 degrees, in any direction."""
    angles = np.random.default_rng(seed).random(4) * np.radians([60, 60, 360, 360])
    return robot_curve(list(angles[:2]), list(angles[2:]), points)


@functools.cache
def robot_backdrop(size: int) -> np.ndarray:
    """[size, size, 3]: MoSS-Sim's ramp, from pale at the top to blue-grey."""
    column = np.linspace((234, 239, 247), (178, 191, 206), size).astype(np.uint8)
    return column[:, None].repeat(size, 1)


def pixels_near(spots: np.ndarray, reach: np.ndarray, size: int) -> np.ndarray:
    """Flat indices of a square image's pixels within reach [N, 1] of any of the spots [N, 2]."""
    from PIL import Image, ImageDraw

    near = Image.new("L", (size, size))
    pen = ImageDraw.Draw(near)
    for box in np.hstack([spots - reach, spots + reach]).tolist():
        pen.ellipse(box, fill=1)
    return np.flatnonzero(np.asarray(near).view(bool))


def render_robot(curve: np.ndarray, size: int) -> np.ndarray:
    """The MoSS camera's crop of a ringed tube of radius 10 mm, traced as spheres along the curve."""
    radius = MOSS_RADIUS
    crop_side = MOSS_CROP[2] - MOSS_CROP[0]
    focal = MOSS_FOCAL * size / crop_side
    origin = (MOSS_CENTRE - MOSS_CROP[:2] + 0.5) * size / crop_side - 0.5  # the principal point in this image
    centres = curve @ MOSS_ROTATION.T + MOSS_SHIFT  # [spheres, 3], as the camera sees them

    # Trace only the pixels near the tube.
    spots = centres[:, :2] / centres[:, 2:] * focal + origin + 0.5
    reach = 1.1 * radius * focal / centres[:, 2:] + 1.5  # a sphere's radius in pixels, with a margin
    pixels = pixels_near(spots, reach, size)
    x = pixels % size - origin[0]
    y = pixels // size - origin[1]
    rays = np.stack([x, y, np.full(len(pixels), focal)])  # [3, pixels]
    rays /= np.linalg.norm(rays, axis=0)

    # Find the sphere that each ray enters first, or else the one that it misses by least.
    ahead = centres.astype(np.float32) @ rays.astype(np.float32)  # [spheres, pixels]: how far along the ray
    outside = ((centres**2).sum(1, keepdims=True) - radius**2).astype(np.float32)
    inside = ahead * ahead - outside  # half the ray's chord through the sphere, squared; negative for a miss
    miss_penalty = np.where(inside > 0, np.float32(1), np.float32(-1e4))  # puts every miss behind every hit
    entries = ahead - np.sqrt(np.abs(inside)) * miss_penalty
    nearest = entries.argmin(0)  # [pixels]
    columns = np.arange(len(pixels))
    depth = ahead[nearest, columns]
    half_chord = np.sqrt(np.maximum(inside[nearest, columns], 0))

    # The arc length of each hit: its sphere's, plus how far the hit lies along the tube from that sphere's centre.
    last = len(curve) - 1
    tangents = np.gradient(centres, axis=0) * last / MOSS_LENGTH  # unit vectors
    hits = rays * (depth - half_chord)
    beyond = ((hits - centres.T.take(nearest, 1)) * tangents.T.take(nearest, 1)).sum(0)
    s = (nearest / last + beyond / MOSS_LENGTH).astype(np.float32)

    # Lit from the camera, with ten rings and an edge that fades over one pixel.
    lit = 57 + 116 * half_chord / radius  # grey level: 57 at the rim, 173 facing the camera
    rings = 0.8 + 0.2 * np.cos(20 * np.pi * s)
    grey = lit * rings
    off_axis = np.sqrt(np.maximum(radius**2 - inside.max(0), 0))  # metres between the ray and the curve
    coverage = (0.5 + (radius - off_axis) * focal / depth).clip(0, 1)
    image = robot_backdrop(size).reshape(-1, 3).copy()
    behind = image.take(pixels, 0).T  # [3, pixels]
    image[pixels] = (behind * (1 - coverage) + grey * coverage).T.round()
    return image.reshape(size, size, 3)
