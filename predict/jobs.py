"""From predict's flags to jobs, which the ranks share."""

import errno
import functools
import os
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist

from configurator import UserError
from data import attempt, one_line, progress, until_bad_file
from toolbox.formats.files import (
    IMAGE_SUFFIXES,
    UNREAD_SUFFIXES,
    VIDEO_SUFFIXES,
    BadFile,
    by_stem,
    check_replaceable,
    describe_folder,
    list_files,
    stem_of,
    visible_entries,
    warn_of_skipped,
)
from toolbox.formats.messages import is_first_rank
from toolbox.formats.video import is_video

T = TypeVar("T")
_DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EROFS)  # every later job would meet them too


class Job(NamedTuple):
    """One piece of predict's work. The keys say what each path is for, such as "image" or "mask"."""

    name: str
    inputs: dict[str, Path]
    outputs: dict[str, Path]


def list_inputs(name: str, flag: str, suffixes: set[str] = IMAGE_SUFFIXES) -> dict[str, Path]:
    """What a predict flag names, by stem: one file, or a folder's files."""
    if not name:
        raise UserError(f"predict needs --{flag}=FILE_OR_FOLDER")
    path = Path(name)
    if not path.exists():
        raise UserError(f"{name}: no such file or folder")
    if not path.is_dir():
        return by_stem([path])
    files = list_files(path, suffixes)
    if not files:
        raise UserError(f"{name}: no images in this folder; it holds {describe_folder(path)}")
    if flag == "input":  # what a second input lacks is named by `match_inputs`
        all_files, folders = visible_entries(path)
        others = [file for file in all_files if file.suffix.lower() not in suffixes | UNREAD_SUFFIXES]
        warn_of_skipped(path, others, "this script reads no such files")
        warn_of_skipped(path, folders, "predict does not look into subfolders")
    videos = [file for file in files if is_video(file)]
    if suffixes >= VIDEO_SUFFIXES:
        pictures = {stem_of(file) for file in set(files) - set(videos)}
        unwanted = [video for video in videos if stem_of(video) in pictures]
        warn_of_skipped(path, unwanted, "a picture has the same stem, as in a phone's Live Photo")
    else:
        unwanted = videos
        warn_of_skipped(path, unwanted, "an animation is not one picture")
    return by_stem(file for file in files if file not in unwanted)


def without_stray_videos(inputs: dict[str, Path], name: str, flag: str) -> dict[str, Path]:
    """Among pictures that are matched with the folder `name`, a video that has no match there is passed over."""
    if not name or not Path(name).is_dir() or all(map(is_video, inputs.values())):
        return inputs
    matched = {stem_of(path) for path in list_files(Path(name), IMAGE_SUFFIXES | VIDEO_SUFFIXES)}
    strays = [path for stem, path in inputs.items() if is_video(path) and stem not in matched]
    if strays:
        warn_of_skipped(strays[0].parent, strays, f"no {flag} of the same stem in {name}")
    return {stem: path for stem, path in inputs.items() if path not in strays}


def match_inputs(inputs: dict[str, Path], name: str, flag: str, suffixes: set[str] = IMAGE_SUFFIXES) -> dict[str, Path]:
    """The second input of each input: one file serves them all, and a folder matches by stem."""
    if Path(name).is_file():
        return dict.fromkeys(inputs, Path(name))
    others = list_inputs(name, flag, suffixes)
    for stem, path in inputs.items():
        if stem not in others:
            raise UserError(f"{path}: no {flag} of the same stem in {name}")
    return others


def identity_of(path: Path) -> tuple[int, int]:
    """Device and inode: the same for every name of a file or folder, links included."""
    status = path.stat()
    return status.st_dev, status.st_ino


def protect(inputs: Iterable[Path], outputs: Iterable[Path]) -> None:
    """Refuse to start if an output is one of the inputs, under any name."""
    taken = {identity_of(Path(path)) for path in inputs}
    for path in outputs:
        if os.path.exists(path) and identity_of(path) in taken:  # Path.exists raises for a name that is too long
            raise UserError(f"{path}: this input would be overwritten; choose another --output")


def prepare_outputs(jobs: list[Job], summaries: Sequence[Path]) -> None:
    """Before any work: refuse to overwrite an input, or any other file of the user's."""
    inputs = [path for job in jobs for path in job.inputs.values()]
    outputs = [path for job in jobs for path in job.outputs.values()] + list(summaries)
    protect(inputs, outputs)
    for path in outputs:
        check_replaceable(path)


def _blaming_the_file(work: Callable[[Job], T], job: Job) -> T:
    """Whatever goes wrong in a job becomes a BadFile, so that the other jobs are still done."""
    try:
        return work(job)
    except BadFile:
        raise
    except Exception as error:
        is_debugging = torch.is_anomaly_enabled()  # --debug turns it on
        if is_debugging or getattr(error.__cause__ or error, "errno", None) in _DISK_ERRORS:
            raise
        if isinstance(error, (UserError, OSError)):  # these name their file
            raise BadFile(one_line(error)) from error
        first_line = str(error).strip().partition("\n")[0]
        cause = one_line(error) or f"{type(error).__name__}: {first_line} (--debug shows the traceback)"
        raise BadFile(f"{next(iter(job.inputs.values()), job.name)}: {cause}") from error


def attempt_each(jobs: list, work: Callable[[Any], T]) -> list[T | BadFile]:
    work = functools.partial(_blaming_the_file, work)
    return [attempt(work, job) for job in (progress(jobs, unit="file") if len(jobs) > 1 else jobs)]


def report_bad_files(outcomes: list) -> None:
    """Name every bad file among the outcomes, and then fail."""
    if is_first_rank():
        list(until_bad_file(outcomes, len(outcomes)))


def predict_all(
    jobs: list[Job],
    work: Callable[[Job], T],
    finish: Callable[[list[T]], None] | None = None,
    summaries: Sequence[Path] = (),
) -> None:
    """Do each job on one of the ranks. `finish` then gets the results, and writes the `summaries`."""
    if is_first_rank():
        prepare_outputs(jobs, summaries)
    if dist.is_initialized():
        ranks = dist.get_world_size()
        shares: list = [None] * ranks
        dist.barrier()  # rank 0 may yet refuse
        dist.all_gather_object(shares, attempt_each(jobs[dist.get_rank() :: ranks], work))
        outcomes = [shares[i % ranks][i // ranks] for i in range(len(jobs))]
    else:
        outcomes = attempt_each(jobs, work)
    results = [outcome for outcome in outcomes if not isinstance(outcome, BadFile)]
    if finish and results and is_first_rank():
        finish(results)
    report_bad_files(outcomes)
