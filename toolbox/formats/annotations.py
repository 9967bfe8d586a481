"""About to go: call data.coco_image_id(scene) in place of these two."""

from pathlib import Path
from typing import NamedTuple

from toolbox.formats.outlines import read_coco_panoptic


class Entry(NamedTuple):
    file: Path
    stem: str


def read_segment_list(entry: Entry) -> tuple:
    listed = read_coco_panoptic(entry.file)[1][entry.stem]
    return listed.get("image_id"), listed["segments_info"]
