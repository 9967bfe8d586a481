"""A rig: a calibrated camera, and the robot in front of it.

A curve is [points, 3] from base to tip, in metres in the frame of the robot's base.
"""

import itertools
import math
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np

from configurator import UserError
from toolbox.formats.files import BadFile, read_json

CURVE_POINTS = 51
CURVE_STEPS = 2 * (CURVE_POINTS - 1)


class Rig(NamedTuple):
    """OpenCV's camera model. The camera sees a point p of the base's frame at rotation @ p + shift."""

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


MOSS_RIG = Rig(  # of the MoSS data sets, with the published crop
    focal=(885.82, 885.82),
    centre=(635.25, 356.62),
    distortion=(0.0,) * 8,
    rotation=(-0.050404, 0.223569, -0.973384, 0.949343, 0.313411, 0.022826, 0.310173, -0.922925, -0.228041),
    shift=(0.156329, -0.042987, 0.598890),
    image_size=(1280, 720),
    crop=(397, 68, 909, 580),
    length=0.25,
    radius=0.01,
    segments=2,
    max_bend=math.radians(60),
)
RIG_KEYS = {  # of a rig's JSON: how many numbers each may hold, and what they are
    "K": ((9,), "OpenCV's 3x3 camera matrix"),
    "distortion": ((0, 4, 5, 8, 12, 14), "OpenCV's 4, 5, 8, 12 or 14 coefficients"),
    "rotation": ((3, 9), "OpenCV's rvec, or a 3x3 matrix"),
    "translation_mm": ((3,), "OpenCV's tvec"),
    "image_size": ((2,), "[width, height]"),
    "crop": ((0, 4), "[left, top, right, bottom]"),
    "length_mm": ((1,), "a number"),
    "radius_mm": ((1,), "a number"),
    "segments": ((1,), "a number"),
    "max_bend_degrees": ((1,), "a number"),
}
Points = TypeVar("Points", bound=Any)  # an array or a tensor; this file does not import torch


def curve_length(curve: np.ndarray | list) -> float:
    steps = np.diff(curve, axis=0)
    return float(np.linalg.norm(steps, axis=1).sum())


def rig_from_facts(facts: dict) -> Rig | None:
    """The rig that a checkpoint was trained for. None if it knew no calibration."""
    if not facts.get("rig"):
        return None
    fields = {key: tuple(value) if isinstance(value, list) else value for key, value in facts["rig"].items()}
    return Rig._make(fields[key] for key in Rig._fields)


def rotation_matrices(vectors: np.ndarray) -> np.ndarray:
    """Axis times angle [..., 3] to [..., 3, 3]."""
    from scipy.spatial.transform import Rotation

    return Rotation.from_rotvec(vectors).as_matrix()


def camera_position(rig: Rig) -> np.ndarray:
    """[3], in the base's frame."""
    return -np.array(rig.shift) @ np.reshape(rig.rotation, (3, 3))


def _on_tilted_sensor(x: Any, y: Any, tilt_x: float, tilt_y: float) -> tuple[Any, Any]:
    """Where the ray (x, y, 1) meets a sensor that is turned about x and then about y, in radians."""
    depth = math.sin(tilt_y) * x + math.cos(tilt_y) * (math.cos(tilt_x) - math.sin(tilt_x) * y)
    across = math.cos(tilt_x) * x
    down = math.cos(tilt_y) * y - math.sin(tilt_x) * math.sin(tilt_y) * x
    return across / depth, down / depth


def to_pixels(rig: Rig, points: Points) -> tuple[Points, Points]:
    """Points [..., 3] of the base's frame to pixel columns and rows, as cv2.projectPoints. Takes tensors too."""
    seen = []
    for axis in range(3):
        a, b, c = rig.rotation[3 * axis : 3 * axis + 3]
        seen.append(a * points[..., 0] + b * points[..., 1] + c * points[..., 2] + rig.shift[axis])
    x = seen[0] / seen[2]
    y = seen[1] / seen[2]
    k1, k2, p1, p2, k3, k4, k5, k6, *rare = rig.distortion
    r2 = x * x + y * y
    radial = 1 + r2 * (k1 + r2 * (k2 + r2 * k3))
    radial = radial / (1 + r2 * (k4 + r2 * (k5 + r2 * k6)))
    bent_x = x * radial + 2 * p1 * x * y + p2 * (r2 + 2 * x * x)
    bent_y = y * radial + 2 * p2 * x * y + p1 * (r2 + 2 * y * y)
    if rare:
        s1, s2, s3, s4, tilt_x, tilt_y = rare
        bent_x = bent_x + r2 * (s1 + r2 * s2)  # a thin prism
        bent_y = bent_y + r2 * (s3 + r2 * s4)
        bent_x, bent_y = _on_tilted_sensor(bent_x, bent_y, tilt_x, tilt_y)
    return rig.focal[0] * bent_x + rig.centre[0], rig.focal[1] * bent_y + rig.centre[1]


def project_to_view(rig: Rig, points: Points, width: float, height: float) -> tuple[Points, Points]:
    """The same, in a copy of the rig's crop with this many pixels."""
    left, top, right, bottom = rig.crop
    columns, rows = to_pixels(rig, points)
    columns = (columns - left + 0.5) * width / (right - left) - 0.5
    rows = (rows - top + 0.5) * height / (bottom - top) - 0.5
    return columns, rows


def straight_robot(rig: Rig) -> np.ndarray:
    return np.linspace([0, 0, 0], [0, 0, rig.length], CURVE_POINTS)


def bend_robot(rig: Rig, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """A random centreline [CURVE_STEPS + 1, 3], and the axes [CURVE_STEPS + 1, 3, 3] that it carries along."""
    bend = rng.uniform(0, rig.max_bend, (rig.segments, 1))
    direction = rng.uniform(0, 2 * np.pi, rig.segments)
    mean = bend * np.stack([np.cos(direction), np.sin(direction)], 1)  # [segments, 2]: radians about x and y
    drift = rng.normal(0, rng.uniform(0, 0.35) * rig.max_bend, (rig.segments, 2))  # from a segment's start to its end
    segment, along = np.divmod((np.arange(CURVE_STEPS) + 0.5) * rig.segments / CURVE_STEPS, 1)
    segment = segment.astype(int)
    curvature = mean[segment] + drift[segment] * (along[:, None] - 0.5)
    turns = np.pad(curvature * rig.segments / CURVE_STEPS, ((0, 0), (0, 1)))  # [CURVE_STEPS, 3]
    axes = np.stack(list(itertools.accumulate(rotation_matrices(turns), np.matmul, initial=np.eye(3))))
    tangents = axes[:, :, 2]
    steps = (tangents[:-1] + tangents[1:]) / 2 * rig.length / CURVE_STEPS
    return np.vstack([np.zeros(3), steps.cumsum(0)]), axes


def reach_box(rig: Rig) -> tuple[int, ...]:
    """The box of the frame that holds nearly every shape the robot can take."""
    rng = np.random.default_rng(0)
    curves = np.stack([bend_robot(rig, rng)[0] for _ in range(200)])
    spots = np.stack(to_pixels(rig, curves), -1)  # [shapes, points, 2]
    margin = 2 * rig.radius * max(rig.focal) / np.linalg.norm(rig.shift)  # the tube's width in pixels
    first = np.quantile(spots.min(1), 0.01, axis=0) - margin
    last = np.quantile(spots.max(1), 0.99, axis=0) + margin
    corners = np.clip([first, last], 0, rig.image_size).round()
    return tuple(corners.astype(int).ravel().tolist())


def check_box(box: tuple, width: int, height: int, name: Path | str) -> None:
    if not (len(box) == 4 and 0 <= box[0] < box[2] <= width and 0 <= box[1] < box[3] <= height):
        raise BadFile(f"{name}: crop={box} is no left, top, right, bottom within its {width}x{height} pixels")


def read_rig_numbers(path: Path) -> dict[str, list[float]]:
    """Every key of RIG_KEYS, with its numbers flattened, so that OpenCV's arrays can be written as they come."""
    given = read_json(path)
    unknown = sorted(given.keys() - RIG_KEYS.keys()) if isinstance(given, dict) else [given]
    if unknown:
        raise UserError(f"{path}: a rig is a JSON object with the keys {', '.join(RIG_KEYS)}; not {unknown[0]!r:.40}")
    numbers = {}
    for key, (counts, meaning) in RIG_KEYS.items():
        try:
            values = np.array(given.get(key, []), float).ravel()
            if len(values) not in counts or not np.isfinite(values).all():
                raise ValueError
        except (ValueError, TypeError) as error:
            raise UserError(f"{path}: needs {key!r}: {meaning}") from error
        numbers[key] = values.tolist()
    return numbers


def read_rig(name: str) -> Rig:
    """A rig's JSON, or "moss". Only a photo can show that a calibration is right; this refuses the usual slips."""
    if name == "moss":
        return MOSS_RIG
    numbers = read_rig_numbers(Path(name))
    fx, skew, cx, _, fy, cy, *last_row = numbers["K"]
    if min(fx, fy) <= 0 or skew or last_row != [0, 0, 1]:
        raise UserError(f"{name}: 'K' must be [[fx, 0, cx], [0, fy, cy], [0, 0, 1]]")
    middle = np.array(numbers["image_size"]) / 2
    if np.allclose([cy, cx], middle, rtol=0.1) and not np.allclose([cx, cy], middle, rtol=0.1):
        raise UserError(f"{name}: 'image_size' is [width, height], and the centre in 'K' says that they are swapped")
    rotation = np.array(numbers["rotation"])
    rotation = rotation_matrices(rotation) if len(rotation) == 3 else rotation.reshape(3, 3)
    if not np.allclose(rotation @ rotation.T, np.eye(3), atol=0.01) or np.linalg.det(rotation) < 0:
        raise UserError(f"{name}: 'rotation' is no rotation matrix, or a mirrored one")
    (segments,) = numbers["segments"]
    (degrees,) = numbers["max_bend_degrees"]
    if segments not in range(1, 21) or segments * degrees < 2 * math.pi:  # less is likely to be in radians
        raise UserError(f"{name}: needs 1 to 20 whole 'segments', and 'max_bend_degrees' in degrees")
    distortion = tuple(numbers["distortion"] + [0.0] * 14)[:14]
    rig = Rig(
        focal=(fx, fy),
        centre=(cx, cy),
        distortion=distortion if any(distortion[8:]) else distortion[:8],
        rotation=tuple(rotation.ravel().tolist()),
        shift=tuple(value / 1000 for value in numbers["translation_mm"]),
        image_size=tuple(map(round, numbers["image_size"])),
        crop=tuple(map(round, numbers["crop"])),
        length=numbers["length_mm"][0] / 1000,
        radius=numbers["radius_mm"][0] / 1000,
        segments=round(segments),
        max_bend=math.radians(degrees),
    )

    straight = straight_robot(rig)
    depths = straight @ rotation[2] + rig.shift[2]
    pixel = depths.max() / fx  # in metres, at the robot's far end
    if not 0 < pixel < 2 * rig.radius < min(rig.length, depths.min() / 2):
        raise UserError(
            f"{name}: the robot must be before the camera, over a pixel wide, and longer than it is wide; "
            "are 'translation_mm', 'length_mm' and 'radius_mm' all in millimetres?"
        )
    crop = rig.crop or reach_box(rig)
    spots = np.stack(to_pixels(rig, straight), 1)
    in_view = ((spots >= crop[:2]) & (spots < crop[2:])).all(1)
    if not in_view[-CURVE_POINTS // 4 :].all():  # the rest may be hidden
        raise UserError(
            f"{name}: the straight robot's last quarter leaves the picture or 'crop' (left, top, right, bottom); "
            "the pose must be solvePnP's, from the base to the camera, and in millimetres"
        )
    check_box(crop, rig.image_size[0], rig.image_size[1], name)
    return rig._replace(crop=crop)
