"""Aligning people's photos and videos with a target, or with each other."""

import functools
from collections.abc import Callable, Iterator
from fractions import Fraction
from pathlib import Path
from typing import TextIO

import numpy as np

from configurator import UserError
from data import attempt, overlay_of, progress, say, to_json, write_json
from predict import jobs
from predict.jobs import Job
from predict.mosaic import draw_mosaic, place
from predict.search import Alignment
from predict.views import warp_photo
from toolbox.formats.files import IMAGE_SUFFIXES, VIDEO_SUFFIXES, BadFile, replacing
from toolbox.formats.images import Levels, levels_of, read_alpha, read_image, write_image
from toolbox.formats.messages import counted, is_first_rank, some
from toolbox.formats.video import is_video, read_video, video_length, video_rate, video_suffix, write_video

Register = Callable[[np.ndarray, np.ndarray], Alignment]  # the script's `register`, with its model


def read_photo(path: Path, levels: Levels | None = None) -> np.ndarray:
    """RGB, or RGBA if the file has transparency."""
    image = read_image(path, levels)
    alpha = read_alpha(path)
    return image if alpha is None else np.dstack([image, alpha])


def homography_jobs(source: str, target: str, output: str, canvas: bool = False) -> list[Job]:
    """One job for each input image or video, with the target of the same stem or the one target."""
    inputs = jobs.list_inputs(source, "input", IMAGE_SUFFIXES | VIDEO_SUFFIXES)
    inputs = jobs.without_stray_videos(inputs, target, "target")
    targets = jobs.match_inputs(inputs, target, "target")
    if canvas and all(map(is_video, inputs.values())):
        raise UserError(f"{source}: --canvas is for images, not videos")
    listed = []
    for stem, path in inputs.items():
        if is_video(targets[stem]):
            raise UserError(f"{targets[stem]}: the target must be an image; only the input may be a video")
        endings = {"answer": ".json", "warped": "_warped.png", "overlay": "_overlay.png"}
        if is_video(path):
            endings = {"answer": ".jsonl", "warped": f"_warped{video_suffix(path)}"}
        elif canvas:
            endings["canvas"] = "_canvas.png"
        outputs = {kind: Path(output, stem + ending) for kind, ending in endings.items()}
        listed.append(Job(stem, {"input": path, "target": targets[stem]}, outputs))
    return listed


def align_video(register: Register, job: Job) -> dict[str, bool]:
    """Each frame is aligned with the target on its own, so that errors do not add up."""
    source = job.inputs["input"]
    target = read_image(job.inputs["target"])
    verdicts = {}

    def warped_frames(answers: TextIO) -> Iterator[tuple[Fraction, np.ndarray]]:
        frames = progress(read_video(source), total=video_length(source), unit="frame")
        for number, (seconds, frame) in enumerate(frames):
            found = register(frame, target)
            print(to_json({"frame": number, "time": float(seconds)} | found._asdict()), file=answers)
            verdicts[f"{job.name} frame {number}"] = found.ok
            yield seconds, warp_photo(frame, found.H, target.shape[:2])

    with replacing(job.outputs["answer"]) as partial, partial.open("w") as answers:
        write_video(job.outputs["warped"], warped_frames(answers), video_rate(source), like=source)
    return verdicts


def align_files(register: Register, job: Job) -> dict[str, bool]:
    """Write one job's files. Returns whether each of its pairs is ok, by name."""
    source, target = job.inputs.values()
    if is_video(source):
        return align_video(register, job)
    first = read_photo(source)
    second = read_photo(target)
    found = register(first[..., :3], second[..., :3])
    answer = found._asdict()
    warped = warp_photo(first, found.H, second.shape[:2])
    write_image(job.outputs["warped"], warped, like=source)
    write_image(job.outputs["overlay"], overlay_of(warped, second))
    del warped  # it may be huge
    if "canvas" in job.outputs:
        if levels := levels_of([source, target]):  # deep photos on one canvas need one gain
            first = read_photo(source, levels)
            second = read_photo(target, levels)
        to_target = [np.eye(3), found.H]
        canvas, answer["target_to_canvas"] = draw_mosaic([second, first], to_target, margin=3)
        write_image(job.outputs["canvas"], canvas, like=source)
    write_json(job.outputs["answer"], answer)
    return {job.name: found.ok}


def report(results: list[dict[str, bool]], what: str = "pair") -> None:
    """Say how many failed, and which."""
    verdicts = [verdict for result in results for verdict in result.items()]
    if failed := [name for name, ok in verdicts if not ok]:
        say(f'{len(failed)} of {len(verdicts)} {what}s could not be aligned ("ok": false): {some(failed, 20)}')
    else:
        say(f"aligned {counted(len(verdicts), what)}")


def write_mosaic(register: Register, source: str, output: str) -> None:
    """Write mosaic.png, and each photo's matrix to it."""
    paths = jobs.list_inputs(source, "input")
    if len(paths) < 2:
        raise UserError(f"{source}: a mosaic needs a folder of two or more photos; to align one, give --target")
    picture = Path(output, "mosaic.png")
    listed = [Job(name, {"input": paths[name]}, {"answer": Path(output, f"{name}.json")}) for name in paths]
    jobs.prepare_outputs(listed, [picture])
    read = functools.partial(read_photo, levels=levels_of(paths.values()))  # one gain for all deep tiles
    outcomes = [attempt(read, path) for path in paths.values()]
    listed = [job for job, outcome in zip(listed, outcomes) if not isinstance(outcome, BadFile)]
    photos = [outcome for outcome in outcomes if not isinstance(outcome, BadFile)]
    if len(photos) < 2:
        jobs.report_bad_files(outcomes)

    matrices, confidences = place(register, photos)
    canvas, to_canvas = draw_mosaic([photos[i] for i in matrices], list(matrices.values()))
    middle, *_ = matrices
    write_image(picture, canvas, like=listed[middle].inputs["input"])
    for i, (job, confidence) in enumerate(zip(listed, confidences.tolist())):
        H = to_canvas @ matrices[i] if i in matrices else np.eye(3)
        write_json(job.outputs["answer"], Alignment(H / H[2, 2], confidence, confidence > 0)._asdict())
    report([{job.name: confidence > 0} for job, confidence in zip(listed, confidences)], "photo")
    jobs.report_bad_files(outcomes)


def align_all(register: Register, source: str, target: str, output: str, canvas: bool) -> None:
    """Predict mode."""
    if target or not canvas:
        listed = homography_jobs(source, target, output, canvas)
        jobs.predict_all(listed, functools.partial(align_files, register), report)
    elif is_first_rank():
        write_mosaic(register, source, output)
