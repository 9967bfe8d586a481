"""Segmenting people's pictures."""

import functools
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from configurator import UserError
from data import Objects, Scene, describe_objects, find_scenes, save_objects
from predict.jobs import Job, list_inputs, predict_all
from toolbox.formats.coco import panoptic_outputs, panoptic_summaries, write_panoptic_summaries
from toolbox.formats.files import child, list_files, warn_of_skipped
from toolbox.formats.images import read_mask, resize
from toolbox.formats.labels import cellpose_pictures, thing_flags
from toolbox.formats.microscopy import looks_blank, read_specimen
from toolbox.messages import counted, say, warn_of_kind, warn_once

_Finder = Callable[[np.ndarray], Objects]  # the script's `find_objects`, with its model and settings
_SIZE_TOLERANCE = 1.9  # between an image's median object and the training set's; larger ones fall into pieces


def list_scene_inputs(name: str) -> dict[str, Path]:
    """Images to predict. Of a whole data set, the training images, under the names that stage 2 looks for."""
    root = Path(name)
    if not name or not root.is_dir():
        return list_inputs(name, "input")
    if list_files(root) and not child(root, "annotations", "images", "leftImg8bit", "data_2d_raw"):
        inputs = list_inputs(name, "input")  # its own pictures, whatever lies beside or below them
        masks = cellpose_pictures(inputs.values())
        warn_of_skipped(root, list(masks), "they are labels of the other pictures")
        return {stem: path for stem, path in inputs.items() if path not in masks}
    scenes, _, _ = find_scenes(root)
    if scenes:
        say(f"{name} is a data set: segmenting its {len(scenes)} training images")
    return {scene.name: Path(str(scene.image)) for scene in scenes} or list_inputs(name, "input")


def panoptic_jobs(name: str, folder: Path) -> list[Job]:
    is_data_set = child(folder, "images", "classes") and not (folder / "segments.csv").exists()
    if is_data_set and child(folder, "instances"):
        raise UserError(
            f"{folder / 'instances'}: seems to hold your labels, and would be overwritten; choose another --output"
        )
    inputs = list_scene_inputs(name)
    return [Job(stem, {"image": path}, panoptic_outputs(folder, stem)) for stem, path in inputs.items()]


def _doubt_size(path: Path, segments: list[dict], scale: float, learned: float) -> None:
    """Tiles show objects at one scale. `learned` is the training objects' diameter at that scale."""
    areas = [segment["area"] for segment in segments if segment["instance"]]
    if len(areas) < 3 or not scale or not learned:
        return
    ratio = scale * 2 * math.sqrt(np.median(areas) / math.pi) / learned
    if not 1 / _SIZE_TOLERANCE < ratio < _SIZE_TOLERANCE:
        warn_of_kind(
            path,
            f"its objects are far {'larger' if ratio > 1 else 'smaller'} than the model's, so the count may be wrong; "
            f"give --pixel_scale as {learned:.0f} over their true diameter in pixels",
        )


def segment_file(find: _Finder, model: Any, cfg: Any, facts: dict, job: Job) -> dict:
    """Write one image's pictures. Returns what panoptic.json and segments.csv say of it."""
    path = job.inputs["image"]
    image = read_specimen(path, cfg.channel)
    if model.skips_blank and looks_blank(image):
        warn_once(f"{path}: shows nothing but noise, and is taken to be empty")
    objects = find(image)
    _, segments, label, confidences = objects
    _doubt_size(path, segments, model.tile_scale(cfg), facts.get("diameter", 0) * model.pixel_scale)
    removed = thing_flags(model.categories)[label.classes] & (label.classes >= 0)  # the label still lists these
    removed[[segment["id"] for segment in segments]] = False
    if "void_mask" in job.inputs:
        mask = resize(read_mask(job.inputs["void_mask"]), image.shape[0], image.shape[1], nearest=True)
        label.ids[mask > 127] = 0
        objects = describe_objects(label, confidences, model.categories)
    entry = save_objects(Path(cfg.output), Scene(job.name, job.name, path), image, objects)
    return entry | {"removed": confidences[removed].tolist()}


def _finish(model: Any, cfg: Any, results: list[dict]) -> None:
    write_panoptic_summaries(Path(cfg.output), model.categories, results)
    confidences = [confidence for result in results for confidence in result["removed"]]
    unsure = sum(confidence < model.threshold("min_confidence", cfg) for confidence in confidences)
    for name, count in (("min_confidence", unsure), ("min_area", len(confidences) - unsure)):
        if count:
            say(f"not counted: {counted(count, 'object')} under --{name}={model.threshold(name, cfg):.3g}")


def segment_files(find: _Finder, model: Any, cfg: Any, facts: dict) -> None:
    folder = Path(cfg.output)
    jobs = panoptic_jobs(cfg.input, folder)
    if cfg.void_mask:
        read_mask(Path(cfg.void_mask))  # a bad one is named once, before any work
        jobs = [job._replace(inputs=job.inputs | {"void_mask": Path(cfg.void_mask)}) for job in jobs]
    work = functools.partial(segment_file, find, model, cfg, facts)
    predict_all(jobs, work, functools.partial(_finish, model, cfg), panoptic_summaries(folder))
