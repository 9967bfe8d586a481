"""The harmonizer on people's pictures and videos."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from configurator import UserError
from data import check_arguments, whole_mask
from models import ALL_FILTERS, colour_map, filter_names, harmonize, recolour
from predict.jobs import Job, list_inputs, match_inputs, predict_all, without_stray_videos
from toolbox.files import IMAGE_SUFFIXES, VIDEO_SUFFIXES, BadFile, read_json, to_json, write_text
from toolbox.images import as_mask, check_sizes, hard_mask, read_alpha, read_image, read_mask, resize, write_image
from toolbox.messages import progress, warn_of_kind
from toolbox.video import is_video, read_video, video_length, video_rate, video_suffix, warn_frames_only, write_video

_CODEC_NOISE = 8  # levels by which a video's black, or its transparency, may be off


def _rgba_frames(path: Path) -> Iterator[tuple[Fraction, np.ndarray]]:
    """(time, uint8 [H, W, 4]) for a picture, or for each frame of a video."""
    if is_video(path):
        return read_video(path, alpha=True)
    image = read_image(path)
    alpha = read_alpha(path)
    return iter([(Fraction(0), np.dstack([image, whole_mask(image) if alpha is None else alpha]))])


def mask_frames(path: Path, image_path: Path) -> Iterator[np.ndarray]:
    """The mask of each frame: one image for all, or the frames of a mask video."""
    if not is_video(path):
        yield from itertools.repeat(read_mask(path))
    for _, frame in _rgba_frames(path):
        mask = frame[..., 3] if frame[..., 3].min() < 255 else frame[..., :3].max(2)
        yield as_mask(path, np.where(mask > _CODEC_NOISE, mask, 0))
    raise BadFile(f"{path}: has fewer frames than {image_path}")


def read_masked(path: Path, mask_path: Path | None) -> Iterator[tuple[Fraction, np.ndarray, np.ndarray]]:
    """(time, image, mask) for an image, or for each frame of a video. Without a mask, all is foreground."""
    masks = mask_frames(mask_path, path) if mask_path else None
    frames = read_video(path) if is_video(path) else [(Fraction(0), read_image(path))]
    for seconds, image in frames:
        mask = next(masks) if masks else whole_mask(image)
        check_sizes(image, path, mask, mask_path)
        yield seconds, image, mask


def _check_is_pasted(path: Path, mask_path: Path) -> None:
    """A cut-out is a mask only for a picture that shows it. On the bare background it would recolour that."""
    if not is_video(mask_path) and read_alpha(mask_path) is None:
        return
    _, cutout = next(_rgba_frames(mask_path))
    solid = cutout[..., 3] > 255 - _CODEC_NOISE
    own = cutout[..., 1][solid]
    is_photo = np.sort(np.bincount(own))[-8:].sum() < 0.8 * len(own)  # a painted mask has a few flat colours
    if is_photo and not solid.all():
        _, image, _ = next(read_masked(path, mask_path))
        shown = image[..., 1][solid]
        if np.cov(own, shown)[0, 1] <= 0.3 * own.std() * shown.std():
            raise BadFile(
                f"{mask_path}: is a cut-out that {path} does not show; to paste it, give it as --input with "
                "--background, or else save its alpha as a grey mask"
            )


def harmonizer_jobs(
    source: str, mask: str | None, arguments: str, output: Path, cube: bool, background: str = ""
) -> list[Job]:
    """One job for each image or video. `mask` is None where none is needed, and the other inputs may be empty."""
    media = IMAGE_SUFFIXES | VIDEO_SUFFIXES
    images = without_stray_videos(list_inputs(source, "input", media), mask or "", "mask")
    found = {"image": images}  # by role, then by stem
    if mask is not None:
        found["mask"] = match_inputs(images, mask, "mask", media)
    if arguments:
        found["arguments"] = match_inputs(images, arguments, "arguments", {".json"})
    if background:
        found["background"] = match_inputs(images, background, "background", media)

    jobs = []
    for stem, path in images.items():
        inputs = {role: paths[stem] for role, paths in found.items()}
        if videos := [file for file in (path, inputs.get("background", path)) if is_video(file)]:
            outputs = {"result": output / f"{stem}{video_suffix(videos[0])}", "arguments": output / f"{stem}.jsonl"}
        else:
            outputs = {"result": output / f"{stem}.png", "arguments": output / f"{stem}.json"}
            if cube:
                outputs["cube"] = output / f"{stem}.cube"
        if background:
            outputs["composite"] = output / "composite" / outputs["result"].name
        if arguments and outputs["arguments"].exists() and outputs["arguments"].samefile(inputs["arguments"]):
            del outputs["arguments"]  # the user edited it in place, so it is an input now
        jobs.append(Job(stem, inputs, outputs))
    return jobs


def read_arguments(path: Path, names: Sequence[str]) -> list[float]:
    """The filters' arguments from a JSON object. One that is left out is 0."""
    try:
        given = read_json(path)
    except UserError as error:
        raise BadFile(str(error)) from error
    return check_arguments(given, names, path)


def write_arguments(path: Path, frames: list[dict[str, float]]) -> None:
    """One JSON object a line: an image has one, and a video one for each frame."""
    write_text(path, "".join(to_json(arguments) + "\n" for arguments in frames))


def colour_cube(image: np.ndarray, arguments: Tensor, side: int = 33) -> np.ndarray:
    """That map on a lattice: [side, side, side, 3], indexed blue, green, red."""
    axis = torch.linspace(0, 1, side, device=arguments.device)
    blue, green, red = torch.meshgrid(axis, axis, axis, indexing="ij")
    lattice = torch.stack([red, green, blue])  # [3, side, side, side]
    apply = colour_map(image, arguments)
    colours = apply(lattice.view(1, 3, side, -1)).view_as(lattice)
    return colours.permute(1, 2, 3, 0).cpu().numpy()


def write_cube(path: Path, colours: np.ndarray) -> None:
    """A 3D look-up table from colours [N, N, N, 3], indexed blue, green, red."""
    rows = "".join(f"{r:.6f} {g:.6f} {b:.6f}\n" for r, g, b in colours.reshape(-1, 3))
    write_text(path, f"LUT_3D_SIZE {len(colours)}\n{rows}")


def _follower(estimate: Callable, edited: Path | None, cfg: Any, device: torch.device) -> Callable[..., Tensor]:
    """From (time, image, mask) to the arguments: the edited file's, or the model's, smoothed over time."""
    arguments = None
    if edited:
        arguments = cfg.strength * torch.tensor([read_arguments(edited, ALL_FILTERS)], device=device)
    then: Fraction | float = -math.inf  # seconds: when the model last saw the object

    def follow(now: Fraction, image: np.ndarray, mask: np.ndarray) -> Tensor:
        nonlocal arguments, then
        if arguments is None:
            arguments = estimate(image, mask)
        elif not edited and mask.any():
            memory = math.exp((then - now) / cfg.smoothing) if cfg.smoothing else 0
            arguments = estimate(image, mask).lerp(arguments, memory)
        if mask.any():
            then = now
        return arguments

    return follow


def harmonize_video(path: Path, result: Path, frames: Iterator) -> list[Tensor]:
    """Write (time, image, mask, arguments) frames as a video like `path`. Returns the arguments of every frame."""
    applied = []

    def harmonized() -> Iterator[tuple[Fraction, np.ndarray]]:
        for now, image, mask, arguments in progress(frames, total=video_length(path), unit="frame"):
            applied.append(arguments)
            yield now, harmonize(image, mask, arguments)

    write_video(result, harmonized(), video_rate(path), like=path)
    return applied


def _harmonize_file(on_image: Callable, estimate: Callable, cfg: Any, device: torch.device, job: Job) -> None:
    path = job.inputs["image"]
    frames = read_masked(path, job.inputs.get("mask"))
    edited = job.inputs.get("arguments")
    if "mask" in job.inputs and not edited:
        _check_is_pasted(path, job.inputs["mask"])
    if is_video(path):
        follow = _follower(estimate, edited, cfg, device)
        rows = harmonize_video(path, job.outputs["result"], ((*frame, follow(*frame)) for frame in frames))
        applied = [dict(zip(filter_names(row), row[0].tolist())) for row in rows]
    else:
        _, image, mask = next(frames)
        given = dict(zip(ALL_FILTERS, read_arguments(edited, ALL_FILTERS))) if edited else None
        result, arguments = on_image(image, mask, given)
        write_image(job.outputs["result"], result, like=path)  # with its alpha and colour profile
        if "cube" in job.outputs:
            write_cube(job.outputs["cube"], colour_cube(image, torch.tensor([list(arguments.values())])))
        applied = [arguments]
    if "arguments" in job.outputs:
        write_arguments(job.outputs["arguments"], applied)


# ---- Pasting a cut-out


def _cutouts(path: Path, mask_path: Path | None) -> Iterator[tuple[Fraction, np.ndarray]]:
    """(time, RGBA), with the mask for its alpha if there is one."""
    if mask_path:
        yield from ((now, np.dstack([image, mask])) for now, image, mask in read_masked(path, mask_path))
        return
    for i, (now, cutout) in enumerate(_rgba_frames(path)):
        if i == 0 and cutout[..., 3].min() == 255:
            raise BadFile(f"{path}: has no transparency, so pasting it needs a --mask")
        if is_video(path):
            cutout[..., 3] *= cutout[..., 3] > _CODEC_NOISE
        yield now, cutout


def _looped(path: Path) -> Iterator[tuple[Fraction, np.ndarray]]:
    """A video's frames, over and over, each with the time at which it ends."""
    frame_time = 1 / video_rate(path)
    end = Fraction(0)
    while True:
        start = end
        for now, image in read_video(path):
            end = start + now + frame_time
            yield end, image


def _over_background(
    cutouts: Iterator, path: Path, is_moving: bool
) -> Iterator[tuple[Fraction, np.ndarray, np.ndarray]]:
    """(time, cut-out, background). A moving cut-out sets the length; a still one lasts as long as its background."""
    if not is_video(path):
        still = read_image(path)
        yield from ((now, cutout, still) for now, cutout in cutouts)
    elif not is_moving:
        _, cutout = next(cutouts)
        yield from ((now, cutout, image) for now, image in read_video(path))
    else:
        warn_frames_only(path)
        backgrounds = _looped(path)
        end, image = next(backgrounds)
        for now, cutout in cutouts:
            while end <= now:
                end, image = next(backgrounds)
            yield now, cutout, image


def _placed(cutout: np.ndarray, size: tuple, path: Path, cfg: Any) -> np.ndarray:
    """The cut-out at its place and scale, on a transparent layer of `size` (height, width)."""
    own_size = np.array(cutout.shape[:2])
    scale = cfg.scale or min(1, *(size / own_size))
    if scale < 1 and not cfg.scale:
        warn_of_kind(path, "is larger than its background, so it is shrunk to fit; --scale sets its size")
    new_size = (own_size * scale).round().clip(min=1)
    corner = (np.multiply(size, cfg.place[::-1]) - new_size / 2).round()  # (y, x), perhaps outside the frame
    visible = np.array([corner, corner + new_size]).clip(0, size)
    (top, left), (bottom, right) = visible.astype(int).tolist()
    if top == bottom or left == right:
        raise BadFile(f"{path}: lies outside its background; --place is two shares of the frame, such as 0.5,0.7")
    box = (visible - corner) * own_size / new_size  # the same part, in the cut-out's own pixels
    layer = np.zeros((*size, 4), np.uint8)
    if scale == 1:  # resampling would round the colours of a soft edge
        (y0, x0), (y1, x1) = box.astype(int)
        layer[top:bottom, left:right] = cutout[y0:y1, x0:x1]
    else:
        layer[top:bottom, left:right] = resize(cutout, bottom - top, right - left, tuple(box[:, ::-1].ravel()))
    return layer


def _blend(colours: np.ndarray, alpha: np.ndarray, background: np.ndarray) -> np.ndarray:
    from PIL import Image

    return np.array(Image.composite(*map(Image.fromarray, (colours, background, alpha))))


def _paste_file(estimate: Callable, cfg: Any, device: torch.device, job: Job) -> None:
    path = job.inputs["image"]
    background_path = job.inputs["background"]
    like = path if is_video(path) else background_path  # it gives a video its timing and sound, a picture its profile
    applied = []

    def frames(harmonized: bool) -> Iterator[tuple[Fraction, np.ndarray]]:
        follow = _follower(estimate, job.inputs.get("arguments"), cfg, device)
        cutouts = _cutouts(path, job.inputs.get("mask"))
        for now, cutout, background in _over_background(cutouts, background_path, is_video(path)):
            layer = _placed(cutout, background.shape[:2], path, cfg)
            colours = layer[..., :3]
            alpha = layer[..., 3]
            composite = _blend(colours, alpha, background)
            if not harmonized:
                yield now, composite
                continue
            arguments = follow(now, composite, alpha)
            applied.append(dict(zip(filter_names(arguments), arguments[0].tolist())))
            if "cube" in job.outputs:
                write_cube(job.outputs["cube"], colour_cube(composite, arguments))
            # Recolour before blending, or the background that shows through a soft edge would change too.
            colours = recolour(colours, hard_mask(alpha > 0), colour_map(composite, arguments), device)
            yield now, _blend(colours, alpha, background)

    for role in ("result", "composite"):
        pictures = frames(harmonized=role == "result")
        if is_video(like):
            counted = iter(progress(pictures, total=video_length(like), unit="frame"))
            write_video(job.outputs[role], counted, video_rate(like), like)
        else:
            write_image(job.outputs[role], next(pictures)[1], like, alpha=False)
    if "arguments" in job.outputs:
        write_arguments(job.outputs["arguments"], applied)


def harmonize_files(on_image: Callable, estimate: Callable, cfg: Any, device: torch.device) -> None:
    """on_image(image, mask, arguments) is the script's `harmonize`; estimate(image, mask) gives the arguments alone."""
    mask = None if (cfg.enhancer or cfg.background) and not cfg.mask else cfg.mask
    jobs = harmonizer_jobs(cfg.input, mask, cfg.arguments, Path(cfg.output), cfg.cube, cfg.background)
    if cfg.background:
        predict_all(jobs, functools.partial(_paste_file, estimate, cfg, device))
    elif cfg.scale or cfg.place != (0.5, 0.5):
        raise UserError("--place and --scale need a --background to paste onto")
    else:
        predict_all(jobs, functools.partial(_harmonize_file, on_image, estimate, cfg, device))
