"""A robot's shape in people's photos and videos."""

import functools
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np

import data
from configurator import UserError
from data import progress, say, to_json
from predict.jobs import Job, list_inputs, predict_all
from toolbox.formats.files import IMAGE_SUFFIXES, VIDEO_SUFFIXES, BadFile, replacing
from toolbox.formats.images import read_image, write_image
from toolbox.formats.video import is_video, read_video, video_length
from toolbox.synthetic.robot import Rig

Sense = Callable[[np.ndarray, Path], tuple[np.ndarray, bool]]  # the script's sense_shape, with its model


def sense_file(sense: Sense, framing: data.Framing, job: Job) -> list[bool]:
    """A line of JSON for each frame; a photo is a video of one. Returns whether each was ok."""
    path = job.inputs["frames"]
    frames: Iterable
    if is_video(path):
        frames = progress(read_video(path), total=video_length(path), desc=job.name, leave=False)
    else:
        frames = [(None, read_image(path))]
    verdicts = []
    with replacing(job.outputs["points"]) as partial, partial.open("w") as file:
        for seconds, image in frames:
            points_mm, ok = sense(image, path)
            when = {} if seconds is None else {"seconds": float(seconds)}
            print(to_json(when | {"points_mm": points_mm, "ok": ok}), file=file)
            verdicts.append(ok)

    if "picture" in job.outputs:  # the photo, and two views of the curve
        curve = points_mm / 1000
        _, box = framing.view(image, path)
        if box and framing.rig:
            image = data.draw_robot(image, box, framing.rig, curve, "lime" if ok else "red")
        elif box:
            left, top, right, bottom = box
            image = image[top:bottom, left:right]
        plot = data.plot_curves([curve], 512)
        write_image(job.outputs["picture"], data.picture_row([image, plot], 512))
    return verdicts


def report_doubts(results: list[list[bool]]) -> None:
    verdicts = [ok for frames in results for ok in frames]
    if not all(verdicts):
        say(
            f"{verdicts.count(False)} of {len(verdicts)} frames are not ok: no robot where the model expects one, or "
            "an impossible length. A model serves only the rig that it was trained for; see docs/shape.md"
        )


def sense_files(sense: Sense, framing: data.Framing, name: str, output: str) -> None:
    jobs = []
    for stem, path in list_inputs(name, "input", IMAGE_SUFFIXES | VIDEO_SUFFIXES).items():
        if is_video(path):
            outputs = {"points": Path(output, f"{stem}.jsonl")}
        else:
            outputs = {"points": Path(output, f"{stem}.json"), "picture": Path(output, f"{stem}.png")}
        jobs.append(Job(stem, {"frames": path}, outputs))
    predict_all(jobs, functools.partial(sense_file, sense, framing), report_doubts)


def draw_straight_robot(rig: Rig, job: Job) -> None:
    image = read_image(job.inputs["image"])
    box = data.rig_box(rig, image)
    if box is None:
        raise BadFile(f"{job.inputs['image']}: {data.rig_misfit(rig, image)}")
    write_image(job.outputs["picture"], data.draw_robot(image, box, rig, rig.straight_curve(), "lime"))


def draw_straight_robots(rig: Rig | None, name: str, output: str) -> None:
    """--straight: the straight robot over each photo, to check a calibration by eye. It asks the model nothing."""
    if rig is None:
        raise UserError("--straight needs --rig=FILE.json")
    jobs = []
    for stem, path in list_inputs(name, "input").items():
        jobs.append(Job(stem, {"image": path}, {"picture": Path(output, f"{stem}_straight.png")}))
    predict_all(jobs, functools.partial(draw_straight_robot, rig))
