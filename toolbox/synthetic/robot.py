"""A continuum robot before a calibrated camera. A shape is rendered once, and painted anew for every sample."""

import functools
import itertools
import math
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from toolbox.formats.images import resize

CURVE_POINTS = 51  # a curve is [CURVE_POINTS, 3] from base to tip, in metres in the frame of the robot's base
CURVE_STEPS = 2 * (CURVE_POINTS - 1)
S_RANGE = (-0.25, 1.25)  # the arc lengths that a byte holds: mount and cap reach beyond 0..1
GRAIN_DEVIATION = 32
SPLAT_SPACING = 0.6  # pixels between samples of the surface, where it is nearest


class Rig(NamedTuple):
    """OpenCV's camera model, and the robot. The camera sees a point p of the base's frame at rotation @ p + shift."""

    focal: tuple[float, ...]  # fx, fy in pixels
    centre: tuple[float, ...]  # the principal point: cx, cy
    distortion: tuple[float, ...]  # k1, k2, p1, p2, k3, k4, k5, k6; then s1 to s4 and two tilts, unless all are 0
    rotation: tuple[float, ...]  # 3x3, row by row
    shift: tuple[float, ...]  # metres
    image_size: tuple[int, ...]  # width, height
    crop: tuple[int, ...]  # the box that the model sees: left, top, right, bottom
    length: float  # metres. Straight, the robot lies along +z
    radius: float  # metres
    segments: int  # of equal length
    max_bend: float  # of one segment, in radians

    def camera_position(self) -> np.ndarray:
        return -np.array(self.shift) @ np.reshape(self.rotation, (3, 3))

    def straight_curve(self) -> np.ndarray:
        return np.linspace([0, 0, 0], [0, 0, self.length], CURVE_POINTS)

    def to_pixels(self, points: Any) -> tuple[Any, Any]:
        """Points [..., 3], an array or a tensor, to the frame's columns and rows, as cv2.projectPoints."""
        X, Y, Z = (points[..., axis] for axis in range(3))
        seen = []  # in the camera's frame
        for axis in range(3):
            a, b, c = self.rotation[3 * axis : 3 * axis + 3]
            seen.append(a * X + b * Y + c * Z + self.shift[axis])
        x = seen[0] / seen[2]
        y = seen[1] / seen[2]
        k1, k2, p1, p2, k3, k4, k5, k6, *rare = self.distortion
        r2 = x * x + y * y
        radial = 1 + r2 * (k1 + r2 * (k2 + r2 * k3))
        radial = radial / (1 + r2 * (k4 + r2 * (k5 + r2 * k6)))
        u = x * radial + 2 * p1 * x * y + p2 * (r2 + 2 * x * x)
        v = y * radial + 2 * p2 * x * y + p1 * (r2 + 2 * y * y)
        if rare:  # a thin prism, and a sensor that is turned about x and then about y
            s1, s2, s3, s4, *tilts = rare
            u = u + r2 * (s1 + r2 * s2)
            v = v + r2 * (s3 + r2 * s4)
            sin_x, sin_y = map(math.sin, tilts)
            cos_x, cos_y = map(math.cos, tilts)
            depth = sin_y * u + cos_y * (cos_x - sin_x * v)
            v = (cos_y * v - sin_x * sin_y * u) / depth
            u = cos_x * u / depth
        fx, fy = self.focal
        cx, cy = self.centre
        return fx * u + cx, fy * v + cy

    def to_view(self, points: Any, width: float, height: float) -> tuple[Any, Any]:
        """The same, in a copy of the crop with this many pixels."""
        left, top, right, bottom = self.crop
        columns, rows = self.to_pixels(points)
        columns = (columns - left + 0.5) * width / (right - left) - 0.5
        rows = (rows - top + 0.5) * height / (bottom - top) - 0.5
        return columns, rows


def rotation_matrices(vectors: np.ndarray) -> np.ndarray:
    """Axis times angle [..., 3] to [..., 3, 3]."""
    from scipy.spatial.transform import Rotation

    return Rotation.from_rotvec(vectors).as_matrix()


def bend_robot(rig: Rig, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """A random centreline [CURVE_STEPS + 1, 3], and the axes [CURVE_STEPS + 1, 3, 3] that it carries along."""
    bend = rng.uniform(0, rig.max_bend, (rig.segments, 1))
    direction = rng.uniform(0, 2 * np.pi, rig.segments)
    mean = bend * np.stack([np.cos(direction), np.sin(direction)], 1)  # [segments, 2]: radians about x and y
    unevenness = rng.uniform(0, 0.35) * rig.max_bend
    drift = rng.normal(0, unevenness, (rig.segments, 2))  # from a segment's start to its end
    places = (np.arange(CURVE_STEPS) + 0.5) * rig.segments / CURVE_STEPS  # of each step's middle, in segments
    segment, along = np.divmod(places, 1)
    segment = segment.astype(int)
    curvature = mean[segment] + drift[segment] * (along[:, None] - 0.5)
    turns = np.zeros((CURVE_STEPS, 3))  # each step's rotation vector; the robot does not twist
    turns[:, :2] = curvature * rig.segments / CURVE_STEPS
    turned = itertools.accumulate(rotation_matrices(turns), np.matmul, initial=np.eye(3))
    axes = np.stack(list(turned))
    tangents = axes[:, :, 2]
    steps = (tangents[:-1] + tangents[1:]) / 2 * rig.length / CURVE_STEPS
    return np.vstack([np.zeros(3), steps.cumsum(0)]), axes


def miscalibrate(rig: Rig, rng: np.random.Generator) -> Rig:
    """The camera as it may really be, given what the calibration says."""
    sloppiness = rng.lognormal(0, 0.5)
    tilt = rotation_matrices(rng.normal(0, sloppiness * math.radians(0.4), 3))  # about the base
    rotation = np.reshape(rig.rotation, (3, 3)) @ tilt
    shift = rig.shift + rng.normal(0, sloppiness * 0.003 * rig.length, 3)
    focal = np.array(rig.focal) * rng.normal(1, 0.02)
    return rig._replace(focal=focal.tolist(), rotation=rotation.ravel().tolist(), shift=shift.tolist())


def random_outline(rig: Rig, rng: np.random.Generator) -> np.ndarray:
    """[N, 2] in metres: places along the centreline and the radius there, from the mount's end to the tip's cap."""
    s = np.linspace(0, 1, CURVE_POINTS)
    radii = np.full(CURVE_POINTS, rig.radius * rng.uniform(0.9, 1.2))  # a sleeve adds more than a ruler is out
    if rng.random() < 0.3:  # a loose sleeve
        bumps = rng.normal(1, rng.uniform(0, 0.05), rng.integers(2, 24))
        radii *= np.interp(s, np.linspace(0, 1, len(bumps)), bumps)
    body = np.stack([rig.length * s, radii], 1)
    if rng.random() < 0.4:  # a mount behind the base
        mount_radius = radii[0] * max(rng.uniform(0.6, 1.7), 1)
        mount_length = rig.length * rng.uniform(0, 0.2)
        body = np.vstack([[-mount_length, mount_radius], [0, mount_radius], body])
    roundness = np.clip(rng.uniform(-1.5, 1.2), 0, 1)  # 0: flat ends; 1: half a sphere
    angles = np.linspace(0, np.pi / 2, 8)[1:]
    cap = np.stack([roundness * np.sin(angles), np.cos(angles) - 1], 1)  # from the rim to the axis, in radii
    base_cap = body[0] + body[0, 1] * cap[::-1] * [-1, 1]
    tip_cap = body[-1] + body[-1, 1] * cap
    return np.vstack([base_cap, body, tip_cap])


def sweep_tube(
    centres: np.ndarray, axes: np.ndarray, outline: np.ndarray, length: float, spacing: float
) -> tuple[np.ndarray, np.ndarray]:
    """The outline turned about the centreline: points [3, rings, spokes] `spacing` apart, and each ring's s."""
    steps = np.linalg.norm(np.diff(outline, axis=0), axis=1)
    walked = np.concatenate([[0], steps.cumsum()])
    rings = math.ceil(walked[-1] / spacing) + 2
    even = np.linspace(0, walked[-1], rings)
    s = np.interp(even, walked, outline[:, 0]) / length
    radii = np.interp(even, walked, outline[:, 1])
    nearest = np.clip(s * CURVE_STEPS, 0, CURVE_STEPS).round().astype(int)
    beyond = (s - nearest / CURVE_STEPS) * length  # the tube runs straight on from the nearest point
    middles = centres[nearest] + beyond[:, None] * axes[nearest, :, 2]  # [rings, 3]
    girth = 2 * np.pi * radii.max()
    angles = np.linspace(0, 2 * np.pi, math.ceil(girth / spacing) + 8)
    circle = np.stack([np.cos(angles), np.sin(angles)])
    sideways = radii[:, None, None] * axes[nearest, :, :2]  # [rings, 3, 2]
    surface = middles.T[..., None] + sideways.swapaxes(0, 1) @ circle
    return surface.astype(np.float32), s


def splat(uv: np.ndarray, values: np.ndarray, size: int) -> np.ndarray:
    """Add values [C, N] bilinearly to the four pixels around uv [2, N]: [C, size, size]. `resize` filters alike."""
    side = size + 4  # what is out of view lands on a margin of two pixels
    columns, rows = uv.clip(-2, size) + 2
    left = np.floor(columns)
    top = np.floor(rows)
    top_left = (top * side + left).astype(int)
    corners = top_left + np.array([0, 1, side, side + 1])[:, None]  # [4, N]
    across = np.stack([left + 1 - columns, columns - left])
    down = np.stack([top + 1 - rows, rows - top])
    weights = (down[:, None] * across).reshape(4, -1)
    weighted = (weights * values[:, None]).reshape(len(values), -1)  # [C, 4 * N]
    sums = [np.bincount(corners.ravel(), channel, side * side) for channel in weighted]
    return np.reshape(sums, (-1, side, side))[:, 2:-2, 2:-2]


def visible_facets(camera: Rig, surface: np.ndarray, s: np.ndarray, size: int, min_depth: float) -> tuple:
    """The facets that face the camera: uv in the view [2, N], xyz and normals in its frame [3, N], areas and s [N].

    A facet of `sweep_tube`'s surface lies between two rings and two spokes; its diagonals give area and normal.
    """
    rotation = np.reshape(camera.rotation, (3, 3)).astype(np.float32)
    shift = np.array(camera.shift, np.float32)
    xyz = np.tensordot(rotation, surface, 1) + shift[:, None, None]
    uv = np.stack(camera.to_view(np.moveaxis(surface, 0, -1), size, size))
    corners = np.concatenate([uv, xyz])  # [5, rings, spokes]: column, row, x, y, depth
    first = corners[:, 1:, 1:] - corners[:, :-1, :-1]
    second = corners[:, 1:, :-1] - corners[:, :-1, 1:]
    middles = corners[:, :-1, :-1] + first / 2
    areas = (first[1] * second[0] - first[0] * second[1]) / 2  # negative where the facet faces away
    shown = (areas > 0) & (middles[4] > min_depth)

    middles = middles[:, shown]
    normals = np.cross(first[2:, shown], second[2:, shown], axis=0)
    normals /= np.linalg.norm(normals, axis=0) + 1e-20
    between_rings = (s[1:, None] + s[:-1, None]) / 2
    s = np.broadcast_to(between_rings, shown.shape)[shown]
    return middles[:2], middles[2:], normals, areas[shown], s


def render_shape(rig: Rig, seed: int, size: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A random robot in a view of size x size: its curve, the pixels it touches [N], and their bytes [5, N].

    The bytes hold coverage in 0..1, the normal's parts to the right, down and towards the camera in -1..1, and the arc
    length in S_RANGE. The surface is cut into facets smaller than a pixel, and each adds its area where it lands.
    """
    rng = np.random.default_rng(seed)
    centres, axes = bend_robot(rig, rng)
    camera = miscalibrate(rig, rng)
    outline = random_outline(rig, rng)
    left, top, right, bottom = rig.crop
    focal = max(rig.focal) * size / min(right - left, bottom - top)  # in the view's pixels
    depths = centres @ camera.rotation[6:] + camera.shift[2]
    nearest = max(depths.min(), rig.length / 4)  # a robot that reaches the lens would need endless facets
    surface, s = sweep_tube(centres, axes, outline, rig.length, SPLAT_SPACING * nearest / focal)
    uv, xyz, normals, areas, s = visible_facets(camera, surface, s, size, nearest / 2)

    spread = rng.random()  # a light at the camera is a lamp (1), or far behind it (0)
    from_camera = xyz * np.array([[spread], [spread], [1]], np.float32)
    facing = -(normals * from_camera).sum(0) / np.linalg.norm(from_camera, axis=0)
    normals = np.stack([*normals[:2], facing])
    along = np.interp(s, S_RANGE, (0, 1))
    looks = np.vstack([(normals + 1) / 2, along])  # [4, facets] in 0..1

    # Where the tube passes in front of itself, the nearer part outweighs the farther.
    behind = (xyz[2].astype(float) - nearest) / (2 * rig.radius)  # in widths of the tube
    weights = areas * np.exp(-np.minimum(behind, 600))  # any more would round to zero
    values = np.vstack([areas, weights, weights * looks])
    sums = splat(uv, values, size).reshape(-1, size * size)
    pixels = np.flatnonzero(sums[0] > 1 / 255)
    coverage, total_weight, *weighted = sums[:, pixels]
    planes = np.vstack([1.03 * coverage, weighted / total_weight])  # the facets' sum ripples by 3 %
    levels = (255 * planes.clip(0, 1)).round()
    return centres[::2], pixels.astype(np.int32), levels.astype(np.uint8)


def draw_clutter(seed: int, side: int) -> np.ndarray:
    """[side, side, 3]: patches, boxes and cables of every size, mottled. Its statistics are near a photograph's."""
    from PIL import Image, ImageDraw

    rng = np.random.default_rng(seed)
    large = 2 * side  # for smooth edges
    greys = rng.uniform(0, 255, (12, 1))
    colourfulness = rng.uniform(5, 60)
    palette = greys + rng.normal(0, colourfulness, (12, 3))
    wall = palette[0].astype(int).clip(0, 255)
    picture = Image.new("RGB", (large, large), tuple(wall))
    pen = ImageDraw.Draw(picture)
    extents = large * 0.015 / rng.uniform(0.0005, 1, rng.integers(30, 500)) ** 0.65  # many small, a few large
    for extent in sorted(extents, key=lambda extent: -extent * rng.lognormal()):
        shade = palette[rng.integers(12)] + rng.normal(0, 12)
        colour = tuple(shade.astype(int).clip(0, 255))
        corners = rng.uniform(0, large, 2) + rng.normal(0, extent, (4, 2))
        box = [*corners.min(0), *corners.max(0)]
        thickness = math.ceil(rng.uniform(0, 0.25) * min(extent, 0.3 * large))
        kind = rng.integers(5)
        if kind == 0:
            pen.ellipse(box, colour)
        elif kind == 1:
            pen.rectangle(box, colour)
        elif kind == 2:
            pen.polygon(corners.ravel().tolist(), colour)
        elif kind == 3:
            pen.line(corners[:2].ravel().tolist(), colour, thickness)
        else:
            start = rng.uniform(0, 360)
            pen.arc(box, start, start + rng.uniform(40, 200), colour, thickness)
    image = resize(np.array(picture), side, side).astype(np.float32)
    for cells in (4, 12, 40, 120):
        mottle = resize(rng.standard_normal((cells, cells), np.float32), side, side)
        image += rng.uniform(0, 20) * mottle[..., None]
    return image.clip(0, 255).astype(np.uint8)


@functools.cache
def grain(size: int) -> np.ndarray:
    """int8 [2 * size, 2 * size] of Gaussian noise. Cutting from it is much faster than drawing it anew."""
    noise = np.random.default_rng(0).normal(0, GRAIN_DEVIATION, (2 * size, 2 * size))
    return noise.clip(-127, 127).astype(np.int8)


def random_window(planes: np.ndarray, size: int, rng: np.random.Generator) -> np.ndarray:
    top, left = rng.integers(planes.shape[-1] - size + 1, size=2)
    return planes[..., top : top + size, left : left + size].copy()


# Painting simulated scenes, in batch on the device. The arithmetic is in place where it can be, for speed on a CPU


class Draws:
    """A batch's random numbers [B, N] in 0..1, handed out in order, shaped [B, count, 1, 1] to act on images."""

    def __init__(self, numbers: Tensor) -> None:
        self.unused = numbers[..., None, None]

    def uniform(self, low: float, high: float, count: int = 1) -> Tensor:
        drawn = self.unused[:, :count]
        self.unused = self.unused[:, count:]
        return low + (high - low) * drawn

    def sometimes(self, chance: float, high: float) -> Tensor:
        """Up to `high` with this chance, and otherwise zero."""
        return high * self.uniform(1 - 1 / chance, 1).clamp(min=0)

    def colour(self) -> Tensor:
        """Greys are likelier than strong colours."""
        grey = self.uniform(0.03, 1)
        tint = self.uniform(-0.6, 0.6, 3) * self.uniform(0, 1) ** 3
        return (grey + tint).clamp(0, 1)


def paint_background(photo: Tensor, coverage: Tensor, draws: Draws) -> Tensor:
    """Anything from a plain wall to the photo itself, in uneven light and with the robot's shadow."""
    clutter = draws.uniform(-0.4, 1.6).clamp(0, 1)
    gain = clutter * draws.uniform(0.4, 1.2) * draws.uniform(0.85, 1.15, 3)
    background = (photo * (gain / 255)).add_((1 - clutter) * draws.colour())

    # Light and shadow are soft, so they are made at a quarter of the size.
    silhouette = coverage[:, :, ::4, ::4]
    identity = torch.eye(2, 3, device=photo.device)
    placement = identity + draws.uniform(-0.25, 0.25, 6).reshape(-1, 2, 3)
    grid = F.affine_grid(placement, list(silhouette.shape), align_corners=False)
    shadow = draws.sometimes(0.4, 0.6) * F.grid_sample(silhouette, grid, align_corners=False)
    unevenness = draws.uniform(0, 0.3)
    corners = 1 + unevenness * draws.uniform(-1, 1, 4).reshape(-1, 1, 2, 2)
    light = F.interpolate(corners, shadow.shape[2:], mode="bilinear") * (1 - shadow)
    return background.mul_(F.interpolate(light, photo.shape[2:], mode="bilinear"))


def paint_pattern(s: Tensor, draws: Draws) -> Tensor:
    """How much of its second colour the robot shows at each arc length: in rings, on its mount and at its tip."""
    ring_count = draws.uniform(2, 5.5) ** 2
    phase = draws.uniform(0, 2 * math.pi)
    waves = torch.cos(s * (2 * math.pi * ring_count) + phase)
    thinness = draws.uniform(-0.5, 0.8)
    sharpness = draws.uniform(0.5, 4)
    contrast = draws.sometimes(0.5, 1)
    rings = ((waves - thinness) * sharpness).clamp_(0, 1).mul_(contrast)
    mount_until = draws.uniform(-0.4, 0.4).clamp(max=0)
    tip_from = 1.3 - draws.sometimes(0.5, 0.36)  # mostly beyond the tip, where nothing shows
    on_ends = (s < mount_until) | (s > tip_from)
    return torch.maximum(rings, on_ends.float())


def paint_robot(geometry: Tensor, photo: Tensor, draws: Draws) -> Tensor:
    """The tube's colour at every pixel, covered or not: patterned, lit, stained and glossy."""
    first, last = S_RANGE
    s = geometry[:, 4:] * ((last - first) / 255) + first
    pattern = paint_pattern(s, draws)
    sideways = draws.uniform(-1, 1, 2) * draws.sometimes(0.8, 2)  # the light is near the camera, or far to one side
    ahead = torch.ones_like(sideways[:, :1])
    light = F.normalize(torch.cat([sideways, ahead], 1), dim=1)  # [B, 3, 1, 1]
    lit = (geometry[:, 1:4] * (light / 127.5)).sum(1, keepdim=True)  # a normal is its bytes / 127.5 - 1
    lit.sub_(light.sum(1, keepdim=True)).clamp_(0, 1)
    ambient = draws.uniform(0.1, 0.9)
    stains = 1 - draws.sometimes(0.3, 0.5) / 255 * photo[:, 1:2].flip(2)  # any texture will do
    exposure = draws.uniform(0.9, 1.25)
    shade = (lit * (1 - ambient)).add_(ambient).mul_(stains).mul_(exposure)
    highlight = lit.square().square_().square_().square_()  # the 16th power; pow() is slower
    gloss = highlight.mul_(draws.sometimes(0.4, 0.6))
    first_colour = draws.colour()
    second_colour = draws.colour()
    colour = (pattern * (second_colour - first_colour)).add_(first_colour)  # [B, 3, H, W]
    return colour.mul_(shade).add_(gloss)


def paint_scenes(geometry: Tensor, photo: Tensor, grain: Tensor, look: Tensor) -> Tensor:
    """Bytes of geometry [B, 5, H, W], background and grain to images. 64 random numbers give each its look."""
    draws = Draws(look)
    coverage = geometry[:, :1] / 255
    image = paint_background(photo, coverage, draws)
    image.lerp_(paint_robot(geometry, photo, draws), coverage)

    blur = draws.sometimes(0.4, 0.2)  # the share that each of four neighbours gets
    neighbours = image[..., :-2, 1:-1] + image[..., 2:, 1:-1]
    neighbours += image[..., 1:-1, :-2]
    neighbours += image[..., 1:-1, 2:]
    inner = image[..., 1:-1, 1:-1]
    inner.mul_(1 - 4 * blur).add_(neighbours.mul_(blur))
    noise = grain[:, None] * (draws.sometimes(0.7, 0.025) / GRAIN_DEVIATION)
    return image.add_(noise).clamp_(0, 1)
