"""A robot's shape in people's photos and videos."""

import math
from pathlib import Path

import numpy as np

from data import view_box
from predict.jobs import Job, list_inputs
from toolbox.files import IMAGE_SUFFIXES, VIDEO_SUFFIXES, BadFile
from toolbox.images import picture_row, read_image, write_image
from toolbox.rig import Rig, draw_on_photo, misfit, plot_curves, spots_in_box, straight_robot
from toolbox.video import is_video


def write_shape_picture(
    path: Path, image: np.ndarray, box: tuple | None, rig: Rig | None, curve: np.ndarray, ok: bool
) -> None:
    """The photo and two views of the curve. With a rig, the curve is drawn on the photo: green if ok, else red."""
    if rig and box:
        image = draw_on_photo(image, box, rig, curve, "lime" if ok else "red")
    elif box:
        left, top, right, bottom = box
        image = image[top:bottom, left:right]
    write_image(path, picture_row([image, plot_curves([curve], 512)], 512))


def write_straight_robot(rig: Rig, job: Job) -> None:
    """The straight robot and the base's x and y axes over a photo, at its own size, to check the calibration by eye."""
    from PIL import Image, ImageDraw

    path = job.inputs["image"]
    image = read_image(path)
    box = view_box(image, path, (), False, rig)
    if box is None:
        raise BadFile(f"{path}: {misfit(rig, image)}")
    picture = Image.fromarray(draw_on_photo(image, box, rig, straight_robot(rig), "lime"))
    pen = ImageDraw.Draw(picture)
    base, *ends = spots_in_box(rig, box, np.vstack([np.zeros(3), np.eye(3)[:2] * rig.length / 4])).tolist()
    for end, name, colour in zip(ends, "xy", ("red", "deepskyblue")):
        pen.line([*base, *end], colour, math.ceil(len(image) / 360))
        pen.text(end, name, colour, font_size=max(len(image) / 30, 10))
    write_image(job.outputs["picture"], np.array(picture))


def shape_jobs(name: str, output: str) -> list[Job]:
    """An image gives its points and a picture; a video gives one line of points for each frame."""
    jobs = []
    for stem, path in list_inputs(name, "input", IMAGE_SUFFIXES | VIDEO_SUFFIXES).items():
        if is_video(path):
            jobs.append(Job(stem, {"video": path}, {"lines": Path(output, f"{stem}.jsonl")}))
        else:
            outputs = {"points": Path(output, f"{stem}.json"), "picture": Path(output, f"{stem}.png")}
            jobs.append(Job(stem, {"image": path}, outputs))
    return jobs


def straight_robot_jobs(name: str, output: str) -> list[Job]:
    photos = list_inputs(name, "input")
    return [
        Job(stem, {"image": path}, {"picture": Path(output, f"{stem}_straight.png")}) for stem, path in photos.items()
    ]
