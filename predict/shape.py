"""A robot's shape in people's photos and videos."""

import functools
import math
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from configurator import UserError
from data import view_box
from models import ShapeModel
from predict.jobs import Job, list_inputs, predict_all
from toolbox.files import IMAGE_SUFFIXES, VIDEO_SUFFIXES, BadFile, replacing, to_json, write_json
from toolbox.images import picture_row, read_image, write_image
from toolbox.messages import progress, say
from toolbox.rig import Rig, describe_rig, draw_on_photo, find_rig, misfit, plot_curves, spots_in_box, straight_robot
from toolbox.video import is_video, read_video, video_length

_Sense = Callable[[np.ndarray, Path], tuple[np.ndarray, bool]]  # the script's sense_shape, with its model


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
    axes = np.vstack([np.zeros(3), np.eye(3)[:2] * rig.length / 4])  # the base, and the ends of x and y
    base, *ends = spots_in_box(rig, box, axes).tolist()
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


def sense_file(sense: _Sense, model: ShapeModel, cfg: Any, job: Job) -> Counter[bool]:
    """Returns how many frames were ok, and how many not."""
    if "video" in job.inputs:
        path = job.inputs["video"]
        verdicts: Counter[bool] = Counter()
        frames = progress(read_video(path), total=video_length(path), desc=job.name, leave=False)
        with replacing(job.outputs["lines"]) as partial, partial.open("w") as file:
            for seconds, image in frames:
                points_mm, ok = sense(image, path)
                print(to_json({"seconds": float(seconds), "points_mm": points_mm, "ok": ok}), file=file)
                verdicts[ok] += 1
        return verdicts

    path = job.inputs["image"]
    image = read_image(path)
    points_mm, ok = sense(image, path)
    write_json(job.outputs["points"], {"points_mm": points_mm.tolist(), "ok": ok})
    box = view_box(image, path, cfg.crop, model.facts["is_moss"], model.rig)
    write_shape_picture(job.outputs["picture"], image, box, model.rig, points_mm / 1000, ok)
    return Counter([ok])


def report_doubts(results: list[Counter[bool]]) -> None:
    verdicts = sum(results, Counter[bool]())
    if verdicts[False]:
        say(
            f"{verdicts[False]} of {verdicts.total()} frames are not ok: no robot where the model expects one, or an "
            "impossible length. A model serves only the rig that it was trained for; see docs/shape.md"
        )


def sense_files(sense: _Sense, model: ShapeModel, cfg: Any) -> None:
    """Predict mode. With --straight, it draws the rig's straight robot and asks the model nothing."""
    if not cfg.straight:
        jobs = shape_jobs(cfg.input, cfg.output)
        predict_all(jobs, functools.partial(sense_file, sense, model, cfg), report_doubts)
        return
    rig = find_rig(cfg.rig) if cfg.rig else model.rig
    if rig is None:
        raise UserError("--straight needs --rig=FILE.json")
    say(describe_rig(rig))
    predict_all(straight_robot_jobs(cfg.input, cfg.output), functools.partial(write_straight_robot, rig))
