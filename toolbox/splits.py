"""From a script's settings and a layout's finder to the training and validation items."""

import collections
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

from configurator import UserError
from toolbox.formats.files import describe_folder, find_folder, stable_order
from toolbox.formats.labels import list_photos
from toolbox.formats.video import is_video
from toolbox.messages import warn_on_rank_0

HOLD_OUT_ONE_IN = 10  # of the groups, where a data set has no validation split


class SplitSettings(Protocol):
    """What `load_splits` reads of a script's Config."""

    data: str
    val_data: str
    max_samples: int

    @property
    def mode(self) -> str: ...


Finder = Callable[[Path | None], tuple[list, list]]  # a folder's training and validation items; None: built-in data


def find_splits(find: Finder, name: str, may_be_video: bool) -> tuple[list, list]:
    if may_be_video and Path(name).is_file() and is_video(Path(name)):
        train, val = find(Path(name))
        if not train and not val:
            raise UserError(f"{name}: this video is too short to train or validate on")
        return train, val
    train, val = find(find_folder(name) if name else None)
    if not train and not val:
        found = describe_folder(Path(name))
        raise UserError(f"{name}: no data in a layout that this script reads (see its page under docs/); found {found}")
    return train, val


def hold_out(items: list, may_hold_out: Callable[[Any], bool]) -> tuple[list, list]:
    """Training and validation items. Those with one `group`, such as a photo or a clip, stay on one side."""
    groups = stable_order({item.group for item in items if may_hold_out(item)}, key=str)
    held_out = set(groups[: math.ceil(len(groups) / HOLD_OUT_ONE_IN)])
    train = [item for item in items if item.group not in held_out]
    val = [item for item in items if item.group in held_out]
    return train, val


def _found_in(name: str, items: list) -> str:
    """Such as "set: found 4 photos with masks". Each item tells its layout as `kind`, in the plural."""
    kinds = collections.Counter(getattr(item, "kind", "items") for item in items)
    return f"{name}: found " + " and ".join(f"{count} {kind}" for kind, count in kinds.items())


def say_found(cfg: SplitSettings, own: list, others: list, use: str) -> None:
    """The layouts and counts of --data and --val_data, and the `use` that is made of them, in one line."""
    parts = [_found_in(cfg.data, own) if cfg.data else "no --data, so the built-in data is used"] if own else []
    parts += [_found_in(cfg.val_data, others)] if others else []
    warn_on_rank_0("; ".join([*parts, use] if use else parts))


def load_splits(
    find: Finder, cfg: SplitSettings, may_hold_out: Callable[[Any], bool] = bool, may_be_video: bool = False
) -> tuple[list, list]:
    """The training and validation items that the settings ask for. `find` reads a folder, or one video file."""
    train: list = []
    val: list = []
    if cfg.mode == "train" or not cfg.val_data:
        train, val = find_splits(find, cfg.data, may_be_video)
    own = train + val
    if cfg.val_data:
        other_train, other_val = find_splits(find, cfg.val_data, may_be_video)
        val = other_val or other_train
    source = "for validation"
    if not val:
        train, val = hold_out(train, may_hold_out)
        source = "held out for validation"
    if cfg.max_samples:
        train = stable_order(train, key=lambda item: item.name)[: cfg.max_samples]
    use = f"{len(train)} for training, {len(val)} {source}" if own and cfg.data else ""
    say_found(cfg, own, val if cfg.val_data else [], use)
    if cfg.mode == "train" and not train:
        raise UserError(
            f"{cfg.data}: nothing is left to train on beside the validation set; add data or give --val_data"
        )
    return train, val


def find_backgrounds(name: str) -> tuple[list[Path], list[Path]]:
    """A folder's photos for training, and a stable tenth for validation. Fewer than ten serve both."""
    if not name:
        return [], []
    photos = stable_order(list_photos(find_folder(name)), lambda path: path.name)
    if not photos:
        raise UserError(f"{name}: no images in this folder of backgrounds")
    held_out = len(photos) // 10
    return photos[held_out:], photos[:held_out] or photos
