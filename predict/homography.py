"""Aligning people's photos and videos with a target."""

import functools
from collections.abc import Callable, Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any, TextIO

import numpy as np
import torch

from configurator import UserError
from data import overlay_of
from predict.jobs import Job, list_inputs, match_inputs, predict_all, without_stray_videos
from predict.mosaic import draw_mosaic, with_alpha, write_mosaic
from predict.views import Pyramid, warp_photo
from toolbox.formats.files import IMAGE_SUFFIXES, VIDEO_SUFFIXES, replacing, to_json, write_json
from toolbox.formats.images import read_image, write_image
from toolbox.formats.video import is_video, read_video, video_length, video_rate, video_suffix, write_video
from toolbox.messages import counted, is_first_rank, progress, say, some, warn_on_rank_0

_Register = Callable[[np.ndarray, np.ndarray], Any]  # the script's `register`, with its model: gives an Alignment


def homography_jobs(source: str, target: str, output: str, canvas: bool = False) -> list[Job]:
    """One job for each input image or video, with the target of the same stem or the one target."""
    inputs = list_inputs(source, "input", IMAGE_SUFFIXES | VIDEO_SUFFIXES)
    inputs = without_stray_videos(inputs, target, "target")
    targets = match_inputs(inputs, target, "target")
    jobs = []
    for stem, path in inputs.items():
        if is_video(targets[stem]):
            raise UserError(f"{targets[stem]}: the target must be an image; only the input may be a video")
        if is_video(path):
            role = "video"
            endings = {"answer": ".jsonl", "warped": f"_warped{video_suffix(path)}"}
            if canvas:
                warn_on_rank_0("--canvas is for images; a video gets none")
        else:
            role = "image"
            endings = {"answer": ".json", "warped": "_warped.png", "overlay": "_overlay.png"}
            if canvas:
                endings["canvas"] = "_canvas.png"
        outputs = {kind: Path(output, stem + ending) for kind, ending in endings.items()}
        jobs.append(Job(stem, {role: path, "target": targets[stem]}, outputs))
    return jobs


def _align_video(register: _Register, device: torch.device, job: Job) -> dict[str, bool]:
    """Each frame is aligned with the target on its own, so that errors do not add up."""
    source = job.inputs["video"]
    target = read_image(job.inputs["target"])
    verdicts = {}

    def warped_frames(answers: TextIO) -> Iterator[tuple[Fraction, np.ndarray]]:
        frames = progress(read_video(source), total=video_length(source), unit="frame")
        for number, (seconds, frame) in enumerate(frames):
            found = register(frame, target)
            print(to_json({"frame": number, "time": float(seconds)} | found._asdict()), file=answers)
            verdicts[f"{job.name} frame {number}"] = found.ok
            H = torch.tensor(found.H, device=device)[None]
            yield seconds, warp_photo(frame, H, target.shape[:2])

    with replacing(job.outputs["answer"]) as partial, partial.open("w") as answers:
        write_video(job.outputs["warped"], warped_frames(answers), video_rate(source), like=source)
    return verdicts


def report_alignments(results: list[dict[str, bool]]) -> None:
    """Say how many pairs failed, and which."""
    verdicts = [verdict for result in results for verdict in result.items()]
    failed = [name for name, ok in verdicts if not ok]
    if failed:
        say(f'{len(failed)} of {len(verdicts)} pairs could not be aligned ("ok": false): {some(failed, 20)}')
    else:
        say(f"aligned {counted(len(verdicts), 'pair')}")


def _align_files(register: _Register, device: torch.device, job: Job) -> dict[str, bool]:
    """Write one job's files. Returns whether each of its pairs is ok, by name."""
    if "video" in job.inputs:
        return _align_video(register, device, job)
    source = job.inputs["image"]
    first = read_image(source)
    second = read_image(job.inputs["target"])
    found = register(first, second)
    answer = found._asdict()
    H = torch.tensor(found.H, device=device)[None]

    first = with_alpha(first, source)
    if "canvas" in job.outputs:
        photos = [Pyramid(with_alpha(second, job.inputs["target"]), device), Pyramid(first, device)]
        canvas, to_canvas = draw_mosaic(photos, [torch.eye(3).to(H)[None], H], margin=3)
        write_image(job.outputs["canvas"], canvas, like=source)
        answer["target_to_canvas"] = to_canvas[0].tolist()
        del canvas, photos  # they may be huge
    warped = warp_photo(first, H, second.shape[:2])
    write_image(job.outputs["warped"], warped, like=source)
    write_image(job.outputs["overlay"], overlay_of(warped, second))
    write_json(job.outputs["answer"], answer)
    return {job.name: found.ok}


def align_all(register: _Register, device: torch.device, source: str, target: str, output: str, canvas: bool) -> None:
    """Predict mode."""
    if target or not canvas:
        jobs = homography_jobs(source, target, output, canvas)
        predict_all(jobs, functools.partial(_align_files, register, device), report_alignments)
    elif is_first_rank():
        write_mosaic(register, device, source, output)
