"""Segmenting people's pictures."""

from pathlib import Path

from configurator import UserError
from data import find_scenes, is_mask, masks_in
from predict.jobs import Job, list_inputs
from toolbox.coco import panoptic_outputs
from toolbox.files import child, list_files, warn_of_skipped
from toolbox.messages import say


def list_scene_inputs(name: str) -> dict[str, Path]:
    """Images to predict. Of a whole data set, the training images, under the names that stage 2 looks for."""
    root = Path(name)
    if not name or not root.is_dir():
        return list_inputs(name, "input")
    if list_files(root) and not child(root, "annotations", "images", "leftImg8bit", "data_2d_raw"):
        inputs = list_inputs(name, "input")  # its own pictures, whatever lies beside or below them
        masks = [path for stem, path in inputs.items() if is_mask(stem)] if masks_in(root) else []
        warn_of_skipped(root, masks, "they are labels of the other pictures")
        return {stem: path for stem, path in inputs.items() if path not in masks}
    scenes, _ = find_scenes(root)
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
