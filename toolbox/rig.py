"""A rig: a calibrated camera, and the robot in front of it.

A curve is [points, 3] from base to tip, in metres in the frame of the robot's base.
"""

import itertools
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np

from configurator import UserError
from toolbox.files import BadFile, read_json
from toolbox.messages import warn_on_rank_0

CURVE_POINTS = 51
CURVE_STEPS = 2 * (CURVE_POINTS - 1)
KEY_POINTS = np.s_[:, 5::5]  # of a batch of curves, the ten that the paper scores: s = 0.1, 0.2, ..., 1
MEAN_OF = 256  # training curves that make the mean curve

# The camera of the MoSS data sets. It sees a point p of the base's frame at MOSS_ROTATION @ p + MOSS_SHIFT.
MOSS_FRAME = (720, 1280)  # height, width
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


MOSS_RIG = Rig(
    focal=(MOSS_FOCAL, MOSS_FOCAL),
    centre=tuple(MOSS_CENTRE.tolist()),
    distortion=(0.0,) * 8,
    rotation=tuple(MOSS_ROTATION.ravel().tolist()),
    shift=tuple(MOSS_SHIFT.tolist()),
    image_size=MOSS_FRAME[::-1],
    crop=MOSS_CROP,
    length=MOSS_LENGTH,
    radius=MOSS_RADIUS,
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


def errors_mm(curve: np.ndarray, truth: np.ndarray) -> dict[str, float]:
    """The paper's mean errors of the robot's shape (MERS) and of its tip (MERT)."""
    distances = 1000 * np.linalg.norm(curve - truth, axis=1)  # [51]
    at_key_points = distances[KEY_POINTS[1]]
    return {"mers_mm": float(at_key_points.mean()), "mert_mm": float(distances[-1])}


def facts_of_labels(curves: list[np.ndarray], is_moss: bool) -> dict:
    """What a model without a rig keeps of its data, to crop a frame and to judge a curve."""
    lengths = [curve_length(curve) for curve in curves]
    return {"mean_curve": np.mean(curves, 0).tolist(), "lengths": [min(lengths), max(lengths)], "is_moss": is_moss}


def rig_from_facts(facts: dict) -> Rig | None:
    """The rig that a checkpoint was trained for. None if it knew no calibration."""
    if not facts.get("rig"):
        return None
    fields = {key: tuple(value) if isinstance(value, list) else value for key, value in facts["rig"].items()}
    return Rig._make(fields[key] for key in Rig._fields)


def rotation_matrices(vectors: np.ndarray) -> np.ndarray:
    """Rodrigues' formula: axis times angle [..., 3] to [..., 3, 3]."""
    angle = np.linalg.norm(vectors, axis=-1)[..., None, None]
    cross = np.cross(np.eye(3), vectors[..., None, :])  # cross @ p is the cross product of the vector and p
    first = np.sinc(angle / np.pi)  # sin(angle) / angle, safe at 0
    second = np.sinc(angle / 2 / np.pi) ** 2 / 2  # (1 - cos(angle)) / angle ** 2
    return np.eye(3) + first * cross + second * cross @ cross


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


def read_rig_numbers(path: Path) -> dict[str, list[float]]:
    """Every key of RIG_KEYS, with its numbers flattened, so that OpenCV's arrays can be written as they come."""
    if path.suffix.lower() in (".yaml", ".yml"):
        raise UserError(f"{path}: a rig is JSON; 'A calibration in YAML' in docs/shape.md converts OpenCV's or ROS's")
    given = read_json(path)
    if not isinstance(given, dict):
        raise UserError(f"{path}: a rig is a JSON object with the keys {', '.join(RIG_KEYS)}")
    if unknown := sorted(given.keys() - RIG_KEYS.keys()):
        raise UserError(f"{path}: unknown key {unknown[0]!r}; a rig has {', '.join(RIG_KEYS)}")
    numbers = {}
    for key, (counts, meaning) in RIG_KEYS.items():
        try:
            values = np.array(given.get(key, []), float).ravel()
            if len(values) not in counts or not np.isfinite(values).all():
                raise ValueError
        except (ValueError, TypeError) as error:
            raise UserError(f"{path}: needs {key!r}: {meaning}") from error
        numbers[key] = values.tolist()
    for key in ("image_size", "length_mm", "radius_mm", "segments", "max_bend_degrees"):
        if min(numbers[key]) <= 0:
            raise UserError(f"{path}: {key!r} must be above zero")
    return numbers


def read_rig(path: Path) -> Rig:
    """A rig's JSON, refused unless it shows a robot that the camera can see."""
    numbers = read_rig_numbers(path)
    fx, skew, cx, _, fy, cy, *last_row = numbers["K"]
    if min(fx, fy) <= 0 or skew or last_row != [0, 0, 1]:
        raise UserError(f"{path}: 'K' must be [[fx, 0, cx], [0, fy, cy], [0, 0, 1]]")
    rotation = np.array(numbers["rotation"])
    rotation = rotation_matrices(rotation) if len(rotation) == 3 else rotation.reshape(3, 3)
    if not np.allclose(rotation @ rotation.T, np.eye(3), atol=0.01) or np.linalg.det(rotation) < 0:
        raise UserError(f"{path}: 'rotation' is no rotation matrix")
    if numbers["segments"][0] not in range(1, 21):
        raise UserError(f"{path}: 'segments' must be a whole number from 1 to 20")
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
        segments=round(numbers["segments"][0]),
        max_bend=math.radians(numbers["max_bend_degrees"][0]),
    )

    straight = straight_robot(rig)
    depths = straight @ rotation[2] + rig.shift[2]
    if depths.min() < 4 * rig.radius:
        raise UserError(f"{path}: the robot is behind the camera or touches it; is 'translation_mm' in millimetres?")
    spots = np.stack(to_pixels(rig, straight), 1)
    in_frame = ((spots >= 0) & (spots < rig.image_size)).all(1)
    if in_frame.mean() < 0.5:
        raise UserError(f"{path}: most of the straight robot lies outside the picture; check the pose and the units")
    if 2 * rig.radius * fx / depths.max() < 1:
        raise UserError(f"{path}: the robot is under one pixel wide; are its sizes in millimetres?")
    if rig.length <= 2 * rig.radius:
        raise UserError(f"{path}: the robot is no longer than it is wide; is 'length_mm' in millimetres?")
    rig = with_crop(rig, rig.crop or reach_box(rig), path)
    in_crop = ((spots >= rig.crop[:2]) & (spots < rig.crop[2:])).all(1)
    if in_crop.mean() < 0.25:
        raise UserError(f"{path}: the straight robot lies outside its 'crop'; that is left, top, right, bottom")
    return rig


def find_rig(name: str) -> Rig:
    return MOSS_RIG if name == "moss" else read_rig(Path(name))


def check_same_rig(name: str, trained_for: Rig | None) -> None:
    """A checkpoint brings its rig. `name` may be left from training, so the file need not be there any more."""
    if not name:
        return
    if name != "moss" and not Path(name).is_file():
        warn_on_rank_0(f"{name} is not here, so the checkpoint's own rig is used")
    elif not trained_for or find_rig(name)._replace(crop=()) != trained_for._replace(crop=()):
        raise UserError(f"{name}: the checkpoint was trained for another rig; train one with --rig={name}")


def describe_rig(rig: Rig) -> str:
    return (
        f"the rig: a robot of {1000 * rig.length:.0f} mm, {1000 * np.linalg.norm(rig.shift):.0f} mm from the camera, "
        f"in the box {rig.crop} of {rig.image_size[0]}x{rig.image_size[1]} frames"
    )


def check_labels_fit(rig: Rig, curves: list[np.ndarray], name: str) -> None:
    """Labels of another robot, unit or frame would pull against the simulator."""
    if not curves:
        return
    length = np.median([curve_length(curve) for curve in curves])
    first_steps = np.median([curve[5] for curve in curves], axis=0)  # a tenth along, the robot has hardly bent
    off_axis = np.linalg.norm(first_steps / rig.length - [0, 0, 0.1])
    if abs(length / rig.length - 1) > 0.1 or off_axis > 0.1:
        raise UserError(
            f"{name}: the labels are not of the rig's robot, which is {1000 * rig.length:.0f} mm long and leaves "
            "0, 0, 0 along +z; give their own --rig, or leave out --rig and --init_from to learn from the labels alone"
        )


def check_box(box: tuple, width: int, height: int, name: Path | str) -> None:
    if not (len(box) == 4 and 0 <= box[0] < box[2] <= width and 0 <= box[1] < box[3] <= height):
        raise BadFile(f"{name}: crop={box} is no left, top, right, bottom within its {width}x{height} pixels")


def with_crop(rig: Rig, crop: tuple, name: Path | str) -> Rig:
    check_box(crop, rig.image_size[0], rig.image_size[1], name)
    return rig._replace(crop=crop)


def rig_box(rig: Rig, width: int, height: int) -> tuple | None:
    """Where the rig's crop lies in a picture: a whole frame, or the crop alone, at any scale. None for any other."""
    left, top, right, bottom = rig.crop
    frame_width, frame_height = rig.image_size
    if (width, height) == (right - left, bottom - top):
        return (0, 0, width, height)
    if math.isclose(width / height, frame_width / frame_height, rel_tol=0.01):
        return tuple((np.array(rig.crop) * ([width, height] * 2) / (rig.image_size * 2)).tolist())
    if math.isclose(width / height, (right - left) / (bottom - top), rel_tol=0.01):
        return (0, 0, width, height)
    return None


def misfit(rig: Rig, image: np.ndarray) -> str:
    height, width = image.shape[:2]
    left, top, right, bottom = rig.crop
    return (
        f"{width}x{height} has the proportions of neither the rig's frame ({rig.image_size[0]}x{rig.image_size[1]}) "
        f"nor its crop ({right - left}x{bottom - top})"
    )


def spots_in_box(rig: Rig, box: tuple, points: np.ndarray) -> np.ndarray:
    """Points [N, 3] to whole pixels [N, 2] of a picture in which `box` is the rig's crop."""
    left, top, right, bottom = box
    columns, rows = project_to_view(rig, points, right - left, bottom - top)
    spots = np.stack([columns + left, rows + top], 1)
    return np.nan_to_num(spots).clip(-1e5, 1e5).round()  # a failed curve may be anywhere


def draw_on_photo(image: np.ndarray, box: tuple, rig: Rig, curve: np.ndarray, colour: str) -> np.ndarray:
    """The curve and the outline that its robot would have, on a picture in which `box` is the rig's crop."""
    from PIL import Image, ImageDraw

    left, top, right, bottom = box
    across = np.cross(np.gradient(curve, axis=0), curve - camera_position(rig))
    across *= rig.radius / (np.linalg.norm(across, axis=1, keepdims=True) + 1e-12)
    outline = np.vstack([curve + across, (curve - across)[::-1], curve[0] + across[0]])
    picture = Image.fromarray(image)
    pen = ImageDraw.Draw(picture)
    thickness = math.ceil(len(image) / 720)
    for points, width in ((outline, thickness), (curve, 2 * thickness)):
        pen.line(spots_in_box(rig, box, points).ravel().tolist(), colour, width)
    pen.rectangle([left, top, right - 1, bottom - 1], outline="yellow", width=thickness)
    return np.array(picture)


def plot_curves(curves: Sequence[np.ndarray], size: int = 256) -> np.ndarray:
    """Two views side by side, x and then y against z. The first curve is red, the second green."""
    from PIL import Image, ImageDraw

    picture = Image.new("RGB", (2 * size, size), "white")
    pen = ImageDraw.Draw(picture)
    points = np.vstack(curves)
    middle = (points.max(0) + points.min(0)) / 2
    scale = 0.85 * size / max(np.ptp(points, axis=0).max(), 1e-9)  # pixels a metre
    strokes = list(zip(curves, ("red", "green"), (2, 6)))
    for axis, name in enumerate("xy"):
        pen.text((axis * size + 6, 4), f"{name} right, z up; {1000 * size / scale:.0f} mm across", "grey")
        panel_centre = [(axis + 0.5) * size, size / 2]
        for curve, colour, width in reversed(strokes):  # the thin line on top
            line = (curve - middle)[:, [axis, 2]] * [scale, -scale] + panel_centre
            pen.line(line.ravel().tolist(), colour, width)
            pen.ellipse([*(line[0] - 4), *(line[0] + 4)], "black")  # the base
    return np.array(picture)
