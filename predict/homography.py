"""Aligning people's photos and videos with a target."""

import functools
from collections.abc import Callable, Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any, TextIO

import numpy as np
import torch
from torch import Tensor

from configurator import UserError
from predict.jobs import Job, list_inputs, match_inputs, predict_all, without_stray_videos
from predict.mosaic import CANVAS_PIXELS, blend, with_alpha, write_mosaic
from toolbox.files import IMAGE_SUFFIXES, VIDEO_SUFFIXES, replacing, to_json, write_json
from toolbox.geometry import Pyramid, area_scales, draw_in_pieces, grid_over, pictures_of, project, view_at, warp_photo
from toolbox.images import read_image, write_image
from toolbox.messages import counted, progress, say, some, warn_on_rank_0, warn_once
from toolbox.tensors import constant
from toolbox.video import is_video, read_video, video_length, video_rate, video_suffix, write_video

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


def draw_canvas(first: np.ndarray, second: np.ndarray, H: Tensor) -> tuple[np.ndarray, Tensor]:
    """Both photos, RGB or RGBA, on one RGBA picture in the plane of `second`; and the matrix from `second` to it."""
    height, width = first.shape[:2]
    corners = constant([[[0, 0], [width, 0], [width, height], [0, height]]], H) - 0.5
    points = torch.cat([corners, grid_over((height, width), H.device)], 1)
    points = points[:, area_scales(H, points[0]) > 0]  # not those beyond the horizon
    extent = constant(second.shape[1::-1], H)
    reached = torch.cat([project(H, points)[0] + 0.5, extent[None], 0 * extent[None]])
    low, high = reached.round().aminmax(dim=0)
    if (low < -3 * extent).any() or (high > 4 * extent).any():
        warn_once("a canvas is cut off at three times the target's size beyond each of its sides")
    low = torch.maximum(low, -3 * extent)
    high = torch.minimum(high, 4 * extent)
    pixel = max(((high - low).prod().item() / CANVAS_PIXELS) ** 0.5, 1)  # in those of `second`
    if pixel > 1:
        warn_once(f"a canvas is scaled down to {CANVAS_PIXELS // 10**6} megapixels")

    to_second = view_at(low[None] - 0.5, pixel)
    photos = [Pyramid(first, H.device), Pyramid(second, H.device)]
    to_photos = [torch.linalg.inv_ex(H).inverse @ to_second, to_second]
    width, height = ((high - low) / pixel).int().tolist()
    canvas = draw_in_pieces(functools.partial(blend, photos, to_photos), np.empty((height, width, 4), np.uint8), H)
    return canvas, to_second.inverse()


def write_aligned_video(
    job: Job, align: Callable[[np.ndarray, np.ndarray], tuple[dict, np.ndarray]]
) -> dict[str, bool]:
    """align(frame, target) gives a frame's answer and its warped picture. Returns whether each frame is ok."""
    source = job.inputs["video"]
    target = read_image(job.inputs["target"])
    verdicts = {}

    def warped_frames(answers: TextIO) -> Iterator[tuple[Fraction, np.ndarray]]:
        frames = progress(read_video(source), total=video_length(source), unit="frame")
        for number, (seconds, frame) in enumerate(frames):
            answer, warped = align(frame, target)
            print(to_json({"frame": number, "time": float(seconds)} | answer), file=answers)
            verdicts[f"{job.name} frame {number}"] = answer["ok"]
            yield seconds, warped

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


def _align_frame(register: _Register, device: torch.device, frame: np.ndarray, target: np.ndarray) -> tuple:
    """Each frame of a video is aligned with the target on its own, so that errors do not add up."""
    found = register(frame, target)
    H = torch.tensor(found.H, device=device)[None]
    return found._asdict(), warp_photo(frame, H, target.shape[:2])


def _align_files(register: _Register, device: torch.device, job: Job) -> dict[str, bool]:
    """Write one job's files. Returns whether each of its pairs is ok, by name."""
    if "video" in job.inputs:
        return write_aligned_video(job, functools.partial(_align_frame, register, device))
    source = job.inputs["image"]
    first = read_image(source)
    second = read_image(job.inputs["target"])
    found = register(first, second)
    answer = found._asdict()
    H = torch.tensor(found.H, device=device)[None]

    first = with_alpha(first, source)
    if "canvas" in job.outputs:
        canvas, to_canvas = draw_canvas(first, with_alpha(second, job.inputs["target"]), H)
        write_image(job.outputs["canvas"], canvas, like=source)
        answer["target_to_canvas"] = to_canvas[0].tolist()
        del canvas  # it may be huge
    warped, overlay = pictures_of(first, second, H)
    write_image(job.outputs["warped"], warped, like=source)
    write_image(job.outputs["overlay"], overlay)
    write_json(job.outputs["answer"], answer)
    return {job.name: found.ok}


def align_all(register: _Register, device: torch.device, source: str, target: str, output: str, canvas: bool) -> None:
    """Predict mode."""
    if canvas and not target:
        return write_mosaic(register, device, source, output)
    jobs = homography_jobs(source, target, output, canvas)
    predict_all(jobs, functools.partial(_align_files, register, device), report_alignments)
