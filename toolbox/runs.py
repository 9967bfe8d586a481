"""A run's settings, folder and checkpoints. Nothing here loops, calls a model or touches a device.

`cfg` is a script's Config, and `state` a checkpoint's content.
"""

import argparse
import contextlib
import hashlib
import io
import math
import os
import re
import sys
import zipfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

import numpy as np
import torch

from configurator import RELEASE, ROOT, UserError, ask_legacy, parse
from toolbox.cache import share_cache
from toolbox.files import plain, to_json, write_bytes
from toolbox.messages import is_first_rank, progress, say, some
from toolbox.process import avoid_forkserver, keep_freed_memory, plain_errors
from toolbox.provenance import collect_sources, fingerprint_files
from toolbox.ranks import bad_files_among, check_batch, gather, interleave, own_share, read_ahead, report_bad_files
from toolbox.records import FolderLock, RunLog, add_hparams, log_length, start_records

# Settings of every script that do not change what a run computes.
OPERATIONAL = {"mode", "out_dir", "ckpt", "max_minutes", "device", "compile", "num_workers", "input", "output"}
OPERATIONAL |= {"log_every", "eval_every", "save_every", "keep_every"}
WEIGHTS = ROOT / "weights"  # the shipped checkpoints

# Other people's checkpoints hold their flags, and scores as NumPy scalars, which NumPy 1 and 2 name differently.
_FOREIGN_GLOBALS: list = [argparse.Namespace, np.dtype, np.dtypes.Float32DType, np.dtypes.Float64DType]
_FOREIGN_GLOBALS += [(np.float64().__reduce__()[0], f"numpy.{core}.multiarray.scalar") for core in ("core", "_core")]


@dataclass
class Run:
    """The chores around a script's loop. The fields are the script's constants of the same names."""

    script: str  # its file
    config: type
    task: str
    best_metric: str
    higher_is_better: bool
    operational: set[str]
    model_settings: Sequence[str]
    fixed_facts: Sequence[str]
    read_checkpoint: Callable[[Path], dict]

    def __post_init__(self) -> None:
        self.runs = Path("out", Path(self.script).stem)
        self.identity = [field.name for field in fields(self.config) if field.name not in self.operational]
        self._code = sys._getframe(2).f_code  # the script as Python read it, seconds ago: importing torch is slow
        self._sources = collect_sources(Path(self.script))
        self._argv: list[str] = []
        self._lock: FolderLock | None = None

    # Settings

    @contextlib.contextmanager
    def from_command_line(self) -> Iterator[Any]:
        """The settings that the command asks for. Within, Ctrl-C, a bad file or a lost rank gets one line."""
        with plain_errors() as errors, contextlib.closing(self):
            keep_freed_memory()
            self._argv = sys.argv[1:]
            self.given = parse(self.config, self._argv)
            cfg = self.config(**self.given)
            errors.debug = cfg.debug
            yield self.settings_to_train(self.given, self._argv) if cfg.mode == "train" else cfg

    def settings_to_train(self, given: dict, argv: list[str]) -> Any:
        """What is not given is a default, unless an earlier run knows better."""
        cfg = self.config(**given)
        last = Path(cfg.out_dir, "debug" if cfg.debug else "", "last.pt")
        state = self.read_checkpoint(last) if cfg.out_dir and last.exists() else {}
        release = state.get("release", RELEASE)
        if release != RELEASE:  # a run goes on with the defaults and presets of the release that began it
            given = parse(self.config, argv, release)
        settings = self._defaults_of(ask_legacy("release_of_presets", argv) or release)
        start = self.path_of(cfg.init_from)
        if cfg.init_from and (state or start.exists()):  # the weights bring their network
            saved = (state or self.read_checkpoint(start))["config"]
            settings |= {key: saved[key] for key in self.model_settings if key in saved and key in self.identity}
        return self.config(**settings | given)

    def _defaults_of(self, release: str) -> dict:
        """Those that differ from today's."""
        former = ask_legacy("defaults_of", self.task, release) or {}
        return {field.name: former[field.name] for field in fields(self.config) if field.name in former}

    def settings_of(self, state: dict, given: dict) -> Any:
        """For eval and predict: a checkpoint's settings, under those that were given.

        A Config with a `check_weights` method is handed the checkpoint's own settings, and may refuse them.
        """
        cfg = self.config(**inherit_settings(state["config"], given, self.identity))
        if hasattr(cfg, "check_weights"):
            cfg.check_weights(state["config"])
        return cfg

    # The folder

    def open(self, cfg: Any) -> dict:
        """Find and lock the folder of a run with these settings. Returns its last checkpoint, or {} if it is new."""
        check_batch(cfg.batch_size, int(os.environ.get("WORLD_SIZE", 1)), cfg.grad_accum)
        share_cache(cfg.num_workers)
        avoid_forkserver()
        self.close()
        gather(self._check_unedited)
        self.folder = self._folder_for(cfg, self._sources)
        if len(set(gather(str, self.folder))) > 1:
            raise UserError("the ranks have different settings or source; start all with one command on the same code")
        self._lock = FolderLock(self.folder)
        gather(self._lock.take)
        state = {}
        if (self.folder / "last.pt").exists():
            state = self.read_checkpoint(self.folder / "last.pt")
            check_same_run(self.folder, cfg, self.identity, state)
            self._check_same_source(state, cfg)
            say(f"resuming from step {state['step']}" + (", not from init_from" if cfg.init_from else ""))
        elif not cfg.out_dir:
            self._point_to_unfinished()
        if len(set(gather(state.get, "step"))) > 1:
            raise UserError(f"{self.folder}: the ranks see different checkpoints; it must be on a shared file system")
        self._release = state.get("release", RELEASE)
        return state

    def close(self) -> None:
        if self._lock:
            self._lock.close()

    def _check_unedited(self) -> None:
        """Or the loaded code's result would be filed under other code's name."""
        script = Path(self.script)
        edited = [name for name, text in collect_sources(script).items() if self._sources.get(name) != text]
        compiled = compile(self._sources[script.name], self.script, "exec", dont_inherit=True)
        if self._code.co_name == "<module>" and self._code != compiled:
            edited = [script.name]
        if edited:
            raise UserError(f"{some(edited)}: edited after this run started; start Python again")

    def _folder_for(self, cfg: Any, sources: dict[str, bytes]) -> Path:
        """cfg.out_dir, or else <presets>,<flags>-<hash of the settings><hash of the source>."""
        out = Path(cfg.out_dir, "debug" if cfg.debug else "")
        if not cfg.out_dir:
            ending = _short_hash([(key, getattr(cfg, key)) for key in self.identity]) + _short_hash(sources)
            out = min(self.runs.glob(f"*-{ending}"), default=self.runs / f"{self._label(cfg)}-{ending}")
        used = any((out / name).exists() for name in ("best.pt", "config.py", "metrics.jsonl", "source"))
        if used and not (out / "last.pt").exists():
            raise UserError(f"{out}: holds a run's files but no last.pt; choose another --out_dir")
        return out

    def _label(self, cfg: Any) -> str:
        presets = [word for word in self._argv if word.endswith(".py") and not word.startswith("--")]
        words = [Path(preset).stem.removeprefix(f"{self.task}_") for preset in presets]
        without_flags = self.config(**parse(self.config, presets))
        typed = [word.removeprefix("--").partition("=")[0].replace("-", "_") for word in self._argv]
        for key in dict.fromkeys(typed or self.identity):
            if key in self.identity and (typed or getattr(cfg, key) != getattr(without_flags, key)):
                words.append(f"{key}={Path(str(getattr(cfg, key))).name[:24]}")
        label = re.sub(r"[^\w=,.-]", "", ",".join(words) or "defaults", flags=re.ASCII)
        return label if len(label) <= 160 else f"{label[:60]}..{label[-98:]}"  # a sweep's flags come last

    def _point_to_unfinished(self) -> None:
        same_settings = self.runs.glob(f"*-{self.folder.name[-12:-6]}??????/last.pt")
        if newest := max(same_settings, key=os.path.getmtime, default=None):
            with contextlib.suppress(UserError):
                state = self.read_checkpoint(newest)
                if not _is_finished(state, state["config"]["max_steps"]):
                    say(
                        f"starting afresh, as the source has changed since an unfinished run (step {state['step']}); "
                        f"to resume that one with the new source, add --out_dir={newest.parent}"
                    )

    def _check_same_source(self, state: dict, cfg: Any) -> None:
        """An unfinished run may go on with edited code. A finished one has no result of that code to show."""
        if _is_finished(state, cfg.max_steps) and state.get("source") not in (None, _short_hash(self._sources)):
            raise UserError(f"{self.folder}: holds a run that finished with other source; choose another --out_dir")

    def starting_point(self, cfg: Any) -> dict:
        """The checkpoint that a run with `init_from` takes its weights from: its own last one, once it has that."""
        last = self._folder_for(cfg, self._sources) / "last.pt"
        return self.read_checkpoint(last if last.exists() else self.path_of(cfg.init_from))

    # The data

    def check_data(self, cfg: Any, state: dict, facts: dict) -> dict:
        """Note which files the run reads. Returns the facts that it goes on with."""
        facts = keep_facts(self.folder, state, facts, tuple(self.fixed_facts))
        self._files, self._contents = gather(fingerprint_files, cfg, self.identity if is_first_rank() else [])[0]
        earlier = state.get("contents", {})
        changed = [f"--{key}" for key, content in self._contents.items() if earlier.get(key, content) != content]
        if not changed and state.get("files", self._files) != self._files:
            changed = ["--data"]
        if changed and _is_finished(state, cfg.max_steps):
            raise UserError(
                f"{self.folder}: finished before the files of {some(changed)} changed, so its scores are old; "
                "another --out_dir trains afresh, and --mode=eval scores it again"
            )
        if changed:
            say(
                f"the data has changed since step {state['step']} ({some(changed)}), so samples and scores will "
                "differ; another --out_dir starts afresh"
            )
        return facts

    def read_share(self, read_item: Callable, items: list, cfg: Any, facts: dict) -> Iterable[tuple[int, Any]]:
        """This rank's validation items with their numbers, read ahead by its workers. A bad one is a BadFile."""
        numbers = own_share(range(len(items)))
        loaded = read_ahead(lambda i: read_item(items[i], cfg, facts), numbers, cfg.num_workers)
        return zip(progress(numbers, desc="validation", leave=False), loaded)

    def check_validation(self, read_item: Callable, items: list, cfg: Any, facts: dict) -> None:
        """Name all the bad validation files now, and not the first of them after hours of training."""
        if cfg.mode == "eval":
            protect_folders([cfg.data, cfg.val_data], cfg.output)
            announce_validation(items, cfg)
        if (cfg.data or cfg.val_data) and not cfg.debug:
            outcomes = (loaded for _, loaded in self.read_share(read_item, items, cfg, facts))
            report_bad_files(interleave(gather(bad_files_among, outcomes)))

    # Records

    def start_log(self, cfg: Any, state: dict) -> RunLog:
        writer = None
        if is_first_rank():
            writer = start_records(self.folder, cfg, self._sources, state.get("step", 0), state.get("log_bytes", 0))
            add_hparams(writer, {key: getattr(cfg, key) for key in self.identity}, self.best_metric)
        return RunLog(self.folder, writer, cfg.batch_size)

    def best_row(self, history: list[dict]) -> dict:
        """The evaluation with the best score. A NaN is never the best."""
        sound = [row for row in history if math.isfinite(row[self.best_metric])]
        choose = max if self.higher_is_better else min
        return choose(sound, key=lambda row: row[self.best_metric], default={})

    def records(self, history: list[dict]) -> dict:
        """What a checkpoint holds beside the state of the loop."""
        return {
            "format": 1,
            "task": self.task,
            "release": self._release,
            "former_defaults": self._release == "0.1",  # release 0.2 reads this in its place
            "history": history,
            "best": self.best_row(history).get(self.best_metric),
            "log_bytes": log_length(self.folder),
            "files": self._files,
            "contents": self._contents,
            "source": _short_hash(self._sources),
        }

    def report(self, cfg: Any, result: dict | None) -> None:
        """The last line of stdout. A score that is no number then fails the command."""
        if not result:
            return
        if cfg.mode == "train" and not result.get("stopped"):
            result = result | {"out_dir": str(self.folder)}
        if is_first_rank():
            print(to_json(result))
        if not math.isfinite(score := result.get(self.best_metric, 0)):
            raise UserError(f"the model's {self.best_metric} is {score}; try a lower --lr or --dtype=float32")

    @contextlib.contextmanager
    def predicting(self, cfg: Any) -> Iterator[None]:
        if not cfg.output:
            raise UserError("predict needs --output=FOLDER")
        yield
        say(f"wrote the folder {cfg.output}" if Path(cfg.output).is_dir() else f"wrote {cfg.output}")

    # Checkpoints

    @contextlib.contextmanager
    def writing(self, name: str) -> Iterator[io.BytesIO]:
        """A file in the run's folder, which appears whole or not at all."""
        content = io.BytesIO()  # torch.save would report a full disk obscurely
        yield content
        own = self.folder / f"rank{os.environ.get('RANK', 0)}.pt"  # after an error, several ranks may save at once
        write_bytes(self.folder / name if is_first_rank() else own, content.getvalue())
        if not is_first_rank():
            own.replace(self.folder / name)

    @contextlib.contextmanager
    def reading(self, path: Path) -> Iterator[None]:
        """Whatever is wrong with the file gets one line."""
        try:
            check_zip(path)  # torch.load does not look at the checksums
            with torch.serialization.safe_globals(_FOREIGN_GLOBALS):
                yield
        except Exception as error:  # unpickling raises many kinds
            cause = getattr(error, "strerror", None) or "it is damaged, or no checkpoint"
            raise UserError(f"{path}: cannot be loaded ({cause})") from error

    def complete(self, state: dict, path: Path) -> dict:
        """Check a checkpoint. A setting that is newer than the file gets the behaviour that the file knew."""
        check_checkpoint(path, state, self.task)
        state["release"] = state.get("release") or ask_legacy("release_of_checkpoint", state) or RELEASE
        state["config"] = self._defaults_of(state["release"]) | state["config"]
        return state

    def path_of(self, name: str | Path) -> Path:
        return WEIGHTS / f"{self.task}.pt" if name == "pretrained" else Path(name)

    def choose_checkpoint(self, cfg: Any) -> tuple[Path, dict]:
        """For eval and predict: cfg.ckpt, or else the newest best.pt, or else the shipped one. It is named."""
        shipped = self.path_of("pretrained")
        found = Path(cfg.out_dir).glob("best.pt") if cfg.out_dir else self.runs.glob("*/best.pt")
        path = self.path_of(cfg.ckpt) if cfg.ckpt else max(found, key=os.path.getmtime, default=shipped)
        if not cfg.ckpt and path == shipped and (cfg.out_dir or not shipped.exists()):
            raise UserError(f"no best.pt in {cfg.out_dir or self.runs}; train first, or give --ckpt")
        state = self.read_checkpoint(path)
        say(f"using the pretrained {path}" if path == shipped else f"using {path}, step {state['step']}")
        if not cfg.ckpt and path != shipped:
            advice = "; try --ckpt=pretrained" if shipped.exists() else ""
            self.warn_if_no_better(state.get("history", []), advice)
            if advice and not (state["config"].get("data") or state["config"].get("init_from")):
                say("that run saw only built-in data; for real pictures, try --ckpt=pretrained")
        return path, state

    def warn_if_no_better(self, history: list[dict], advice: str = "") -> None:
        best = self.best_row(history)
        score = best.get(self.best_metric, math.nan)
        baseline = best.get(f"baseline_{self.best_metric}", math.nan)
        if score <= baseline if self.higher_is_better else score >= baseline:
            say(
                f"warning: this run never beat doing nothing ({self.best_metric} {score:.4g} against {baseline:.4g}), "
                f"so do not trust its answers{advice}"
            )


def _is_finished(state: dict, max_steps: int) -> bool:
    """Its last step has been scored."""
    return any(row["step"] == max_steps for row in state.get("history", []))


def _short_hash(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:6]


def check_same_run(out: Path, cfg: Any, identity: list[str], state: dict) -> None:
    """Refuse to resume the checkpoint `state` with settings other than its own. Only max_steps may change."""
    if "optimizer" not in state or "scaler" not in state:
        raise UserError(f"{out / 'last.pt'}: lacks the optimiser's state, so it cannot resume; use it as --init_from")
    saved = asdict(type(cfg)()) | state["config"]
    differing = [key for key in identity if key != "max_steps" and saved[key] != getattr(cfg, key)]
    if differing:
        named = ", ".join(f"{key}={saved[key]!r}" for key in differing)
        raise UserError(f"{out}: holds a run with other settings ({named}); choose another --out_dir")
    if state["step"] > cfg.max_steps:
        raise UserError(f"{out}: is at step {state['step']}, past --max_steps={cfg.max_steps}")


def keep_facts(out: Path, state: dict, facts: dict, fixed: tuple[str, ...]) -> dict:
    """A resumed run keeps the facts that it began with. The data must still agree with the `fixed` ones."""
    facts = plain(facts)
    for key in fixed:
        if key in state.get("facts", {}) and plain(state["facts"][key]) != facts[key]:
            raise UserError(
                f"{out}: the data's {key} are not those that this run began with; "
                "choose another --out_dir, and use this run's last.pt as --init_from"
            )
    return state.get("facts", facts)


def check_checkpoint(path: Path, state: dict, task: str) -> None:
    kinds = {"format": int, "task": str, "step": int, "config": dict, "facts": dict, "model": dict}
    if "task" in state and "format" in state and (state["task"], state["format"]) != (task, 1):
        found = f"a {state['task']} checkpoint of format {state['format']}"
        raise UserError(f"{path}: {found}; this script reads {task}, format 1")
    if missing := [key for key, kind in kinds.items() if not isinstance(state.get(key), kind)]:
        raise UserError(f"{path}: is no whole checkpoint; it lacks {', '.join(missing)}")


def inherit_settings(saved: dict, given: dict, identity: list[str]) -> dict:
    """For eval and predict: a checkpoint's settings, under those that the user gave."""
    inherited = set(identity) - {"debug"}
    if "data" in given:
        inherited.discard("val_data")  # new data does not keep the old validation set
    return {key: value for key, value in saved.items() if key in inherited} | given


def check_zip(path: Path) -> None:
    if zipfile.is_zipfile(path):  # torch wrote no archives before 1.6
        with zipfile.ZipFile(path) as archive:
            if archive.testzip():
                raise ValueError("damaged")


def protect_folders(folders: list[str], output: str) -> None:
    for folder in folders:
        if folder and output and Path(output).resolve().is_relative_to(Path(folder).resolve()):
            raise UserError(f"{output}: lies inside the data; choose another --output")


def announce_validation(items: list, cfg: Any) -> None:
    source = cfg.val_data or cfg.data or "the built-in data"
    say(
        f"scoring {len(items)} validation items of {source}"
        + ("" if cfg.val_data else "; --val_data scores a whole folder")
    )
