"""Panoptic segmentation from a few labels: heads on frozen DINOv2, then a fast student on their pseudo-labels.

    python train_panoptic.py                                            # built-in scenes; downloads DINOv2
    python train_panoptic.py config/panoptic_cpu.py --data=cells --shots=10
    python train_panoptic.py --mode=predict --input=cells/images --output=pseudo
    torchrun --nproc_per_node=4 train_panoptic.py config/panoptic_student_cpu.py --data=cells --pseudo_labels=pseudo

After Kaeppeler et al., "SPINO" (ICRA 2024). Data layouts and figures: docs/panoptic.md.
"""

import contextlib
import ctypes
import functools
import hashlib
import io
import json
import math
import os
import platform
import re
import signal
import sys
import threading
import time
import zipfile
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset
from tqdm import tqdm

import configurator
import data
import models
from configurator import Beta, Count, Share, UserError

TASK = "panoptic"
BEST_METRIC = "pq"  # chooses best.pt
HIGHER_IS_BETTER = True


@dataclass
class Config:
    # Method
    stage: Literal[1, 2] = 1  # 1: heads on the frozen backbone; 2: the one-pass student
    shots: str = "10"  # the labelled images to learn from: a number, a file that lists them, or all
    backbone: Literal["small", "base", "tiny", "resnet18", "none"] = "small"  # DINOv2's size; the last two: stage 2
    weights: str = ""  # of the backbone: a hub name or a .safetensors file; empty: its usual name
    freeze: tuple[str, ...] = ()  # prefixes of the parameter names that are not trained
    view: tuple[Count, Count] = (336, 336)  # height and width that an image is scaled to cover
    crop: int = 112  # side of the part of a view that a sample trains on; 0: all of it
    min_zoom: Share = 0.8  # a training view shows at least this share of the image's side
    turns: bool = False  # also transpose and flip upside down, for images that have no up
    jitter: Share = 0.2  # random change of brightness, contrast and saturation, and a quarter as much of hue
    hardest: Share = 0.2  # the semantic loss counts this share of each image's pixels
    min_area: Share = 0.00024  # of the image: smaller things are void, and smaller cores are ignored
    min_stuff_area: Share = 0.0  # of the image: smaller stuff is void
    min_confidence: Share = 0.0  # segments of a lower mean class probability are void
    # Stage 1
    views: Count = 8  # fixed augmented views of each image, whose features are cached
    cache_gb: float = 2.0  # bound of that cache, for each rank
    hidden: Count = 64  # width of the heads; published: 300
    detail: int = 12  # width of the U-Net on the pixels; 0: none, as published
    dropout: Share = 0.3  # of the backbone's channels
    points: Count = 2048  # pixels of a sample at which the loss is taken
    rim: Count = 2  # pixels of a view: nearer than this to another instance is boundary
    interior: Share = 0.5  # probability above which a pixel may belong to a core
    scales: tuple[Count, ...] = (1,)  # at scale n an image is n x n tiles, each enlarged to the view
    mirror: bool = False  # average with the answer for the mirrored image
    # Stage 2
    pseudo_labels: str = ""  # the folder that predict wrote for the unlabelled images
    labelled_share: Share = 0.25  # of each batch comes from the shots
    width: Count = 16  # of the student's first level
    depth: Count = 4  # its levels
    sigma: Count = 3  # of a centre's peak, in pixels of a view
    max_instances: Count = 2000  # in one image
    # Data and training
    data: str = ""  # a folder; empty: built-in data
    val_data: str = ""  # empty: the validation split of data, or a stable tenth of it
    max_samples: int = 0  # train on a stable subset of this size; 0: all
    init_from: str = ""  # start from this checkpoint's weights, with a fresh optimiser
    max_steps: Count = 400  # length of the schedule
    batch_size: Count = 8  # global: split over ranks and micro-steps
    grad_accum: Count = 1  # micro-steps in a step
    lr: float = 3e-3  # peak learning rate
    betas: tuple[Beta, Beta] = (0.9, 0.99)  # of AdamW
    schedule: Literal["cosine", "step", "poly"] = "cosine"  # step: x0.1 after 5/6 of the run; poly: power 0.9
    warmup_steps: int = 20  # linear
    weight_decay: float = 0.05  # decoupled
    grad_clip: float = 1.0  # largest gradient norm; 0: no limit
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"  # auto: half precision on CUDA only
    seed: int = 0  # of the first weights and of every sample
    debug: bool = False  # anomaly detection, tracebacks and a short evaluation, in a run folder of its own
    # Operational
    mode: Literal["train", "eval", "predict"] = "train"  # eval and predict start from a checkpoint's settings
    out_dir: str = ""  # empty: out/<script>/<changed settings>-<hash of settings and source>
    ckpt: str = ""  # for eval and predict; empty: the newest best.pt
    max_minutes: float = 0.0  # save and stop after this long; 0: no limit
    device: Literal["auto", "cpu", "cuda"] = "auto"  # auto: CUDA if every rank can have a GPU
    compile: bool = False  # torch.compile the training step
    num_workers: int = 0  # loader processes for each rank
    log_every: int = 50  # steps; 0: only at the end
    eval_every: int = 5000  # steps; 0: only at the end
    save_every: int = 500  # steps; 0: only with an evaluation or a stop
    keep_every: int = 0  # steps between numbered checkpoints; 0: none
    input: str = ""  # predict: an image, or a folder of them
    output: str = ""  # the folder that predict, or eval, writes to


# These settings may change when a run resumes. Every other one is part of the run's name.
OPERATIONAL = {*data.OPERATIONAL}

# ---- Method

WEIGHTS = {"small": "facebook/dinov2-small", "base": "facebook/dinov2-base", "resnet18": "timm/resnet18.a1_in1k"}


def build_model(cfg: Config, facts: dict, pretrained: bool) -> nn.Module:
    weights, classes = (cfg.weights or WEIGHTS.get(cfg.backbone, "")) * pretrained, len(facts["categories"])
    dino = models.Dino(cfg.backbone, weights) if cfg.backbone in models.Dino.SIZES else None
    if cfg.stage == 2:
        resnet = models.ResNet(18, stages=3, weights=weights) if cfg.backbone == "resnet18" else None
        model: Any = models.Student(dino or resnet, classes, cfg.width, cfg.depth)
    elif dino and cfg.scales:
        model = models.Teacher(dino, classes, cfg.hidden, cfg.detail)
    else:
        raise UserError("stage 1 needs a DINOv2 backbone (small, base or tiny) and at least one scale")
    for prefix in cfg.freeze:
        if not [p.requires_grad_(False) for name, p in model.named_parameters() if name.startswith(prefix)]:
            parts = ", ".join(dict(model.named_children()))
            raise UserError(f"freeze: no parameter starts with {prefix!r}; the parts are {parts}")
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise UserError("freeze: nothing is left to train")
    model.categories = [data.Category(*category) for category in facts["categories"]]
    return model


def load_data(cfg: Config) -> tuple[Any, list, dict]:
    """The training set, the validation items, and facts about the data that the model needs."""
    listed = [] if cfg.shots == "all" or cfg.shots.isdecimal() or cfg.val_data else data.read_list(Path(cfg.shots))
    kept = {data.stem_of(Path(name)) for line in listed for name in (line, line + ".x")}
    whole = replace(cfg, max_samples=0)  # the shots are chosen first
    scenes, val = data.load_splits(data.find_scenes, whole, lambda scene: scene.label and scene.name not in kept)
    val = [scene for scene in val if scene.label is not None]
    if not val:
        raise UserError(f"{cfg.data}: no labelled image is left to validate on; label one more, or give --val_data")
    if cfg.mode != "train":
        return None, val, {}
    categories = tuple(data.read_categories(Path(cfg.data) if cfg.data else None))
    shots, pool = data.choose_shots(scenes, cfg.shots)[: cfg.max_samples or None], []
    if not shots:
        raise UserError(f"{cfg.data}: --shots={cfg.shots} gives no labelled training image")
    if cfg.pseudo_labels:
        if cfg.stage == 1:
            raise UserError("pseudo-labels are for the student; add --stage=2")
        names = {scene.name for scene in shots}
        others = data.stable_order((scene for scene in scenes if scene.name not in names), lambda scene: scene.name)
        pool = data.pseudo_labelled(others, data.find_folder(cfg.pseudo_labels))[: cfg.max_samples or None]
    say(f"{len(shots)} labelled and {len(pool)} pseudo-labelled images, {len(categories)} classes")
    return (shots, pool, categories), val, {"categories": [list(category) for category in categories]}


def teacher_targets(classes: np.ndarray, instances: np.ndarray, points: np.ndarray, rim: int) -> dict:
    """At the chosen pixels. Boundaries count only on things and beside them, and most between two instances."""
    ys, xs = points.T
    steps, own = np.array([-rim, 0, rim]), instances[ys, xs]
    rows = (ys + steps[:, None, None]).clip(0, len(classes) - 1)
    columns = (xs + steps[:, None]).clip(0, classes.shape[1] - 1)
    around = instances[rows, columns].reshape(9, -1)
    touching = ((around > 0) & (around != own)).any(0)
    weight = np.where(own > 0, 1 + 4 * touching, touching & (own == 0)).astype(np.float32)
    return {"classes": classes[ys, xs], "interior": (around == own).all(0).astype(np.float32), "weight": weight}


def student_targets(classes: np.ndarray, instances: np.ndarray, crop: tuple, sigma: int) -> dict:
    """A peak at each instance's centre of mass, and each of its pixels' way there as (dy, dx) in sigmas."""
    numbers, places = instances.clip(min=0), np.indices(instances.shape)
    areas = np.bincount(numbers.ravel())
    centres = np.stack([np.bincount(numbers.ravel(), axis.ravel()) for axis in places]) / areas.clip(min=1)
    numbers, places = numbers[crop], places[:, crop[0], crop[1]]
    heat = np.zeros(numbers.shape, np.float32)
    for y, x in centres[:, np.setdiff1d(numbers, [0])].round().T:
        down = np.exp(-((places[0, :, :1] - y) ** 2) / (2 * sigma**2), dtype=np.float32)
        across = np.exp(-((places[1, :1] - x) ** 2) / (2 * sigma**2), dtype=np.float32)
        np.maximum(heat, down * across, out=heat)
    offsets = ((centres[:, numbers] - places) / sigma).astype(np.float32)
    return {"classes": classes[crop].copy(), "instances": instances[crop].copy(), "centre": heat, "offset": offsets}


def make_sample(train_set: Any, cfg: Config, step: int, position: int, rng: np.random.Generator) -> dict[str, Any]:
    shots, pool, categories = train_set
    scenes = pool if pool and position >= math.ceil(cfg.labelled_share * cfg.batch_size) else shots
    number, variant = int(rng.integers(len(scenes))), int(rng.integers(cfg.views))
    settings = cfg.view, cfg.min_zoom, cfg.turns
    if cfg.stage == 1:
        image, classes, instances = data.cached_view(scenes[number], categories, (cfg.seed, number, variant), *settings)
    else:
        image, classes, instances = data.draw_view(scenes[number], categories, rng, *settings)
    size: Any = np.minimum(cfg.crop or cfg.view, cfg.view)
    corner: Any = rng.integers(cfg.view - size + 1)
    crop = np.s_[corner[0] : corner[0] + size[0], corner[1] : corner[1] + size[1]]
    jitter = (cfg.jitter * rng.uniform(-1, 1, 4) * [1, 1, 1, 0.25]).astype(np.float32)
    if cfg.stage == 2:
        return {"pixels": image[crop].copy(), "jitter": jitter} | student_targets(classes, instances, crop, cfg.sigma)
    points = rng.integers(size, size=(cfg.points, 2))
    return teacher_targets(classes, instances, corner + points, cfg.rim) | {
        "key": f"{number} {variant}",
        "view": image,
        "kept": rng.random((models.Dino.SIZES[cfg.backbone][0], 1, 1)) >= cfg.dropout,  # drawn here, so ranks agree
        "pixels": image[crop].copy(),
        "jitter": jitter,
        "places": ((corner + points + 0.5) / cfg.view)[:, ::-1].astype(np.float32),
        "pixel_places": ((points + 0.5) / size)[:, ::-1].astype(np.float32),
    }


def hardest_pixel_loss(logits: Tensor, classes: Tensor, share: float) -> Tensor:
    """Taken image by image, so that it does not depend on how a batch is split. Void counts as 0."""
    losses = F.cross_entropy(logits.float(), classes.long(), ignore_index=-1, reduction="none").flatten(1)
    return losses.topk(max(int(share * losses.shape[1]), 1), sorted=False).values.mean()


def weighted_mean(losses: Tensor, weight: Tensor) -> Tensor:
    return ((losses * weight).flatten(1).sum(1) / weight.flatten(1).sum(1).clamp(min=1)).mean()


class Objective(nn.Module):
    """A batch to its named loss terms. Every pass of a step is inside this one forward, as DDP needs."""

    def __init__(self, model: Any, cfg: Config) -> None:
        super().__init__()
        self.model, self.cfg, self.cache = model, cfg, dict[str, Tensor]()
        norms = [module for module in model.modules() if isinstance(module, (nn.BatchNorm2d, nn.SyncBatchNorm))]
        self.frozen_norms = [norm for norm in norms if not norm.weight.requires_grad]
        self.features = torch.compiler.disable(self.cached_features)  # or each new key would compile the step again

    def cached_features(self, batch: dict[str, Any]) -> Tensor:
        """One view at a time, and always rounded, so that a hit and a miss give the same bits."""
        maps = []
        for key, view in zip(batch["key"], batch["view"]):
            known = self.cache.get(key)
            maps.append(self.model.backbone(models.to_float(view[None])).half() if known is None else known)
            if (len(self.cache) + 1) * maps[-1].nbytes <= self.cfg.cache_gb * 1e9:
                self.cache[key] = maps[-1]
        return torch.cat([features.float() for features in maps])

    def forward(self, batch: dict[str, Any]) -> dict[str, Tensor]:
        for norm in self.frozen_norms:
            norm.eval()  # freezing holds the statistics too
        pixels = models.to_float(batch["pixels"])
        if self.cfg.stage == 2 or self.cfg.detail:
            pixels = models.jitter_colours(pixels, batch["jitter"])
        if self.cfg.stage == 1:
            features = self.features(batch) * batch["kept"] / max(1 - self.cfg.dropout, 1e-3)
            out = self.model(features, pixels, batch["places"], batch["pixel_places"]).float()
            boundary = F.binary_cross_entropy_with_logits(out[..., -1], batch["interior"], reduction="none")
            logits, terms = out[..., :-1].mT, {"boundary": (boundary * batch["weight"]).mean() * 4}
        else:
            logits, centre, offset = self.model(pixels)
            terms = {
                "centre": 40 * weighted_mean((centre[:, 0] - batch["centre"]) ** 2, batch["instances"] >= 0),
                "offset": 0.5 * weighted_mean((offset - batch["offset"]).abs().sum(1), batch["instances"] > 0),
            }
        terms["semantic"] = hardest_pixel_loss(logits, batch["classes"], self.cfg.hardest)
        return {"loss": torch.stack(list(terms.values())).sum(), **terms}


def build_optimizer(model: nn.Module, cfg: Config) -> torch.optim.Optimizer:
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return torch.optim.AdamW(trainable, cfg.lr, cfg.betas, weight_decay=cfg.weight_decay, fused=True)


def schedule(step: int, cfg: Config, history: list[dict]) -> dict[str, Any]:
    """The optimiser's settings at a step. `history` holds the evaluations so far."""
    progress = step / cfg.max_steps
    decay = (1 + math.cos(math.pi * progress)) / 2
    if cfg.schedule != "cosine":
        decay = 0.1 ** (progress >= 5 / 6) if cfg.schedule == "step" else (1 - progress) ** 0.9
    return {"lr": cfg.lr * decay * min((step + 1) / (cfg.warmup_steps + 1), 1)}


# ---- Evaluate


def segment(model: Any, image: np.ndarray, cfg: Config, device: torch.device) -> tuple[data.Panoptic, Tensor]:
    """The segments at the image's own size, and the class probabilities at the working size."""
    is_thing, (height, width) = np.array([category.isthing for category in model.categories], bool), image.shape[:2]
    scale = min(max(cfg.view[0] / height, cfg.view[1] / width), 4 * max(cfg.view) / max(height, width))
    view = [max(round(side * scale), 1) for side in (height, width)]
    if cfg.stage == 1:
        fineness = max(cfg.scales) / (1 if cfg.detail else 2)  # patch features alone hold no finer detail
        size = [min(side, math.ceil(shown * fineness)) for side, shown in zip((height, width), view)]
        maps = model.probabilities(image, view, size, cfg.scales, device)
        if cfg.mirror:
            maps = (maps + model.probabilities(image[:, ::-1], view, size, cfg.scales, device).flip(2)) / 2
        probabilities, interior = maps[:-1], (maps[-1] > cfg.interior).cpu().numpy()
    else:
        logits, centre, offset = model(models.to_tensor(data.resize(image, view[0], view[1]), device))
        probabilities = logits[0].softmax(0)
    confidence, classes = (x.cpu().numpy() for x in probabilities.max(0))
    if cfg.stage == 1:
        instances = models.fuse(classes, interior, is_thing, cfg.min_area * classes.size)
    else:
        instances = models.group(classes, centre[0], cfg.sigma * offset[0], is_thing, cfg.max_instances)
        votes = np.zeros((instances.max() + 1, len(is_thing)), int)
        np.add.at(votes, (instances, classes), 1)
        classes = np.where(instances > 0, votes.argmax(1)[instances], classes)
    ids, kinds, crowd = data.from_maps(classes, instances, is_thing)
    areas, sums = (np.bincount(ids.ravel(), weights, len(kinds)) for weights in (None, confidence.ravel()))
    large = areas >= ids.size * np.where(is_thing[kinds], cfg.min_area, cfg.min_stuff_area)
    ids = ids * (large & ~crowd & (sums >= cfg.min_confidence * areas))[ids]
    return data.Panoptic(data.resize(ids, height, width, nearest=True), kinds, crowd & False), probabilities


def count_matches(guess: data.Panoptic, truth: data.Panoptic) -> dict[int, list[float]]:
    """For each class: the summed IoU of its matches, TP, FP, FN, and its pixels' intersection and union."""
    shape = len(truth.classes), len(guess.classes)
    pairs = truth.ids.astype(np.int64) * shape[1] + guess.ids
    overlap = np.bincount(pairs.ravel(), minlength=math.prod(shape)).reshape(shape)
    true_area, guessed_area, same = overlap.sum(1), overlap.sum(0), truth.classes[:, None] == guess.classes
    iou = overlap / (true_area[:, None] + guessed_area - overlap - overlap[0]).clip(min=1)
    matched, counts = same & (iou > 0.5) & ~truth.crowd[:, None], {}
    for kind in (set(truth.classes[true_area > 0]) | set(guess.classes[guessed_area > 0])) - {-1}:
        rows, columns = (truth.classes == kind) & (true_area > 0), (guess.classes == kind) & (guessed_area > 0)
        excused = overlap[[0, *np.flatnonzero(rows & truth.crowd)[-1:]]].sum(0) > guessed_area / 2  # on void or crowd
        false, missed = columns & ~matched.any(0) & ~excused, rows & ~truth.crowd & ~matched.any(1)
        both = overlap[rows][:, columns].sum()
        union = true_area[rows].sum() + overlap[1:, columns].sum() - both
        counts[int(kind)] = [float(x.sum()) for x in ((iou * matched)[rows], matched[rows], false, missed, both, union)]
    return counts


def score(model: Any, scene: data.Scene, index: int, cfg: Config, device: torch.device) -> tuple[dict, list]:
    """The scores of one validation item, and its row of the preview."""
    image, truth = data.read_scene(scene, model.categories)
    guess, probabilities = segment(model, image, cfg, device)
    logits, (height, width) = (probabilities + 1e-9).log(), probabilities.shape[1:]
    classes = data.resize(truth.classes.astype(np.int32)[truth.ids], height, width, nearest=True)
    loss = hardest_pixel_loss(logits[None], torch.tensor(classes, device=device)[None], cfg.hardest).item()
    stuff = next((i for i, category in enumerate(model.categories) if not category.isthing), 0)
    blank = data.Panoptic(np.ones_like(truth.ids), np.array([-1, stuff]), np.zeros(2, bool))  # all is the first stuff
    row = {"counts": count_matches(guess, truth), "baseline_counts": count_matches(blank, truth), "val_loss": loss}
    if cfg.mode == "eval" and cfg.output:
        row |= data.write_panoptic(Path(cfg.output), scene.name, image, guess, model.categories)
    return row, [image, data.paint_segments(image, guess), data.paint_segments(image, truth)]


def quality(counts: list[dict], categories: list) -> dict[str, Any]:
    totals = np.zeros((len(categories), 6))
    for kind, values in (item for row in counts for item in row.items()):
        totals[kind] += values
    iou, hits, false, missed, both, union = totals.T
    cases, is_thing = hits + false / 2 + missed / 2, np.array([category[2] for category in categories], bool)
    scores = {"pq": iou / cases.clip(min=0.5), "sq": iou / hits.clip(min=1), "rq": hits / cases.clip(min=0.5)}
    groups = {key: values[cases > 0] for key, values in scores.items()}
    scores["iou"] = both / union.clip(min=1)
    groups["miou"] = scores["iou"][union > 0]
    groups["pq_things"], groups["pq_stuff"] = (scores["pq"][(cases > 0) & kind] for kind in (is_thing, ~is_thing))
    means = {key: float(100 * values.sum() / max(len(values), 1)) for key, values in groups.items()}
    seen = np.flatnonzero(cases + union)
    return means | {"per_class": {categories[i][1]: {k: float(100 * v[i]) for k, v in scores.items()} for i in seen}}


def summarize(rows: list[dict], facts: dict) -> dict[str, Any]:
    ours, baseline = (quality([row[key] for row in rows], facts["categories"]) for key in ("counts", "baseline_counts"))
    per_class = ours.pop("per_class")
    ours |= {f"baseline_{key}": baseline[key] for key in ours}
    return ours | {"val_loss": float(np.mean([row["val_loss"] for row in rows])), "per_class": per_class}


# ---- Predict


def predict(model: Any, cfg: Config, facts: dict, device: torch.device) -> None:
    inputs, out, images, annotations = data.list_scene_inputs(cfg.input), Path(cfg.output), [], []
    pictures = [out / name for stem in inputs for name in (f"panoptic/{stem}.png", f"overlay/{stem}.jpg")]
    data.protect(inputs.values(), pictures)
    for stem, path in tqdm(inputs.items(), unit="image", disable=None):
        image = data.read_image(path)
        segments, (height, width) = segment(model, image, cfg, device)[0], image.shape[:2]
        annotations.append(data.write_panoptic(out, stem, image, segments, model.categories))
        images.append({"id": annotations[-1]["image_id"], "file_name": path.name, "height": height, "width": width})
    categories = [category._asdict() for category in model.categories]
    data.write_json(out / "panoptic.json", {"images": images, "annotations": annotations, "categories": categories})


# ---- Train: from here on, the five scripts are the same

RANK, WORLD = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
RUNS, SETTINGS = Path("out", Path(__file__).stem), list(asdict(Config()))
IDENTITY = SETTINGS[: SETTINGS.index("mode")]  # the settings that make a run what it is
STOP_SIGNALS, STOP = (signal.SIGINT, signal.SIGTERM), threading.Event()


def say(text: str) -> None:
    if RANK == 0:
        tqdm.write(text, file=sys.stderr)


def gather(work: Callable[[], Any]) -> list:
    """What `work` returns on each rank. One rank's failure is raised on all, so that none is left waiting."""
    try:
        outcome = work()
    except (UserError, OSError, KeyboardInterrupt) as error:
        outcome = error
    outcomes = [outcome] * WORLD
    if WORLD > 1:
        dist.all_gather_object(outcomes, outcome)
    for outcome in outcomes:
        if isinstance(outcome, BaseException):
            raise outcome
    return outcomes


def set_up_device(cfg: Config) -> torch.device:
    gpus, ranks, device = torch.cuda.device_count(), int(os.environ.get("LOCAL_WORLD_SIZE", 1)), torch.device("cpu")
    if cfg.device != "cpu" and gpus >= ranks and torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        torch.cuda.set_device(device)
        torch.set_float32_matmul_precision("high")  # TF32
        torch.backends.cudnn.benchmark = cfg.mode == "train"
        if cfg.mode == "train" and not any(word.endswith(".py") for word in sys.argv[1:]):
            say(f"the defaults are sized for a laptop; config/{TASK}_gpu.py is made for GPUs")
    elif cfg.device == "cuda":
        raise UserError(f"--device=cuda needs a GPU for each of {ranks} rank(s), and this machine has {gpus}")
    elif cfg.device == "auto":
        say(f"using the CPU: {gpus} GPU(s) for {ranks} rank(s)")
    if platform.libc_ver()[0] == "glibc":  # keep freed memory: page faults cost a quarter of a CPU step
        ctypes.CDLL(None).mallopt(-1, 1 << 30)  # M_TRIM_THRESHOLD
        ctypes.CDLL(None).mallopt(-3, 1 << 25)  # M_MMAP_THRESHOLD
    if WORLD > 1:
        store, _, _ = next(dist.rendezvous("env://"))
        store = dist.PrefixStore(os.environ.get("TORCHELASTIC_RESTART_COUNT", "0"), store)  # no stale addresses
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo", store=store, rank=RANK, world_size=WORLD)
    return device


def mean_in_rank_order(_: Any, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    """DDP regroups its buckets after a start, which reorders an all-reduce's sums. This keeps a resume exact."""
    parts = [torch.empty_like(bucket.buffer()) for _ in range(WORLD)]
    dist.all_gather(parts, bucket.buffer())
    result: torch.futures.Future[Tensor] = torch.futures.Future()
    result.set_result(functools.reduce(torch.add, parts) / WORLD)
    return result


class Samples(Dataset):
    """Sample i of a run is a function of the seed and i alone, whatever the ranks, workers and restarts."""

    def __init__(self, train_set: Any, cfg: Config) -> None:
        self.train_set, self.cfg = train_set, cfg

    def __getitem__(self, index: int) -> dict[str, Any]:
        rng = np.random.default_rng([self.cfg.seed, index])
        for _ in range(200):
            try:
                return make_sample(self.train_set, self.cfg, *divmod(index, self.cfg.batch_size), rng)
            except data.BadFile as error:
                data.warn_once(f"left out: {error}")
        raise UserError(f"{self.cfg.data}: hardly any training file can be read")


def ignore_signals(worker: int) -> None:
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)  # the rank must outlive a signal to save, and so must its loader


def load_batches(train_set: Any, cfg: Config, first_step: int, device: torch.device) -> Any:
    size = cfg.batch_size // (WORLD * cfg.grad_accum)
    starts = range(first_step * cfg.batch_size + RANK * size, cfg.max_steps * cfg.batch_size, WORLD * size)
    loader = DataLoader(
        Samples(train_set, cfg),
        batch_sampler=(list(range(start, start + size)) for start in starts),
        num_workers=cfg.num_workers,
        pin_memory=device.type == "cuda",
        worker_init_fn=ignore_signals,
    )
    batches: Any = iter(loader)
    try:
        for batch in batches:
            yield {k: v.to(device, non_blocking=True) if isinstance(v, Tensor) else v for k, v in batch.items()}
    finally:
        if cfg.num_workers:
            batches._shutdown_workers()  # they ignore SIGTERM, so an exit would wait for them for ever


@torch.no_grad()
def evaluate(model: nn.Module, items: list, cfg: Config, facts: dict, device: torch.device) -> tuple[dict, np.ndarray]:
    """Metrics and a preview. Ranks take every WORLD-th item, without padding, so each counts once."""
    items = items[:8] if cfg.debug else items

    def score_share() -> dict[int, tuple]:
        scored = {}
        for i in tqdm(range(RANK, len(items), WORLD), "eval", leave=False, disable=RANK > 0 or None):
            if STOP.is_set():
                raise KeyboardInterrupt
            row, pictures = score(model, items[i], i, cfg, device)
            scored[i] = row, data.picture_row(pictures) if i % math.ceil(len(items) / 6) == 0 else None
        return scored

    for buffer in model.buffers() if WORLD > 1 else ():
        dist.broadcast(buffer, 0)  # score the BatchNorm statistics that are saved
    model.eval()
    scored = {i: result for share in gather(score_share) for i, result in share.items()}
    model.train()
    rows, pictures = zip(*(scored[i] for i in range(len(items))))
    if cfg.mode == "eval" and cfg.output and RANK == 0:
        lines = (json.dumps({"name": item.name} | row) + "\n" for item, row in zip(items, rows))
        data.write_text(Path(cfg.output, "scores.jsonl"), "".join(lines))
    return summarize(list(rows), facts), data.stack_rows([row for row in pictures if row is not None])


def read_checkpoint(path: Path) -> dict:
    try:
        with zipfile.ZipFile(path) as archive:
            if archive.testzip():  # torch.load does not look at the checksums
                raise ValueError("damaged")
        state = torch.load(path, map_location="cpu", weights_only=True)
        task, version = state["task"], state["format"]
    except Exception as error:
        cause = getattr(error, "strerror", None) or "it is damaged, or no checkpoint"
        raise UserError(f"{path}: cannot be loaded ({cause})") from error
    if (task, version) != (TASK, 1):
        raise UserError(f"{path}: a {task} checkpoint of format {version}; this script reads {TASK}, format 1")
    return state


def write_checkpoint(state: dict, paths: list[Path]) -> None:
    content = io.BytesIO()  # torch.save would report a full disk obscurely
    torch.save(state, content)
    for path in paths:
        data.write_bytes(path, content.getvalue())


def load_weights(model: nn.Module, weights: dict, path: Any, may_add: bool = False) -> None:
    own = model.state_dict()
    misfits = [key for key in weights if key not in own or own[key].shape != weights[key].shape]
    added = [key for key in own if key not in weights]
    if misfits or (added and not may_add):
        raise UserError(f"{path}: does not fit the model that these settings build, at {(misfits + added)[0]}")
    model.load_state_dict(own | weights)
    if added:
        say(f"{len(added)} tensors are not in {path} and start fresh: {added[0]}, ...")


def open_run(cfg: Config, sources: dict[str, bytes]) -> tuple[Path, dict]:
    """The run's folder, and its last checkpoint if it has one."""
    settings, defaults = {key: getattr(cfg, key) for key in IDENTITY}, asdict(Config())
    changed = ",".join(f"{k}={Path(str(v)).name}" for k, v in settings.items() if v != defaults[k]) or "defaults"
    digest = hashlib.sha256(repr((settings, list(sources.values()))).encode()).hexdigest()[:8]
    out = RUNS / (re.sub(r"[^\w=,.-]", "", changed, flags=re.ASCII)[:80] + f"-{digest}")
    if cfg.out_dir:
        out = Path(cfg.out_dir, "debug" if cfg.debug else "")
    if not (out / "last.pt").exists():
        if any((out / name).exists() for name in ("best.pt", "config.py", "metrics.jsonl", "source")):
            raise UserError(f"{out}: holds a run's files but no last.pt; choose another --out_dir")
        return out, {}
    state = read_checkpoint(out / "last.pt")
    saved = defaults | state["config"]
    if differing := [f"{k}={saved[k]!r}" for k in IDENTITY if k != "max_steps" and saved[k] != settings[k]]:
        raise UserError(f"{out}: holds a run with other settings ({', '.join(differing)}); choose another --out_dir")
    if state["step"] > cfg.max_steps:
        raise UserError(f"{out}: is at step {state['step']}, past --max_steps={cfg.max_steps}")
    say(f"resuming from step {state['step']}" + (", not from init_from" if cfg.init_from else ""))
    return out, state


def start_records(out: Path, cfg: Config, sources: dict[str, bytes], step: int, log_bytes: int) -> Any:
    """Write down what runs, and drop what was logged after the checkpoint. Returns the TensorBoard writer."""
    from torch.utils.tensorboard import SummaryWriter

    settings = (f"{k} = {v!r}\n" for k, v in asdict(cfg).items() if k not in ("out_dir", "max_minutes"))
    data.write_text(out / "config.py", "".join(settings))
    folder = out / "source"
    if any((folder / name).exists() and (folder / name).read_bytes() != text for name, text in sources.items()):
        folder = out / f"source-from-step-{step}"
        say(f"the source has changed since this run began; the new one is kept in {folder}")
    for name, text in sources.items():
        data.write_bytes(folder / name, text)
    with (out / "metrics.jsonl").open("ab") as log:
        log.truncate(min(log_bytes, log.tell()))
    return SummaryWriter(str(out), purge_step=step + 1)


def train(cfg: Config, device: torch.device) -> dict:
    deadline = time.monotonic() + 60 * (cfg.max_minutes or math.inf)
    if cfg.batch_size % (WORLD * cfg.grad_accum):
        raise UserError(f"batch_size={cfg.batch_size} does not split into {WORLD} ranks x {cfg.grad_accum} grad_accum")
    files = [Path(str(name)) for name in (__file__, models.__file__, data.__file__, configurator.__file__)]
    sources = {file.name: file.read_bytes() for file in files}
    out, state = open_run(cfg, sources)
    if len(set(gather(lambda: state.get("step")))) > 1:
        raise UserError(f"{out}: the ranks see different checkpoints; out_dir must be on a shared file system")
    train_set, val_items, facts = load_data(cfg)
    facts, history = state.get("facts", facts), state.get("history", [])
    step, skipped, log_bytes = (state.get(key, 0) for key in ("step", "skipped", "log_bytes"))

    torch.manual_seed(cfg.seed)
    initial = state or (cfg.init_from and read_checkpoint(Path(cfg.init_from)))
    model = build_model(cfg, facts, pretrained=not initial)
    if initial:
        load_weights(model, initial["model"], out if state else cfg.init_from, may_add=not state)
    if device.type == "cuda" and WORLD > 1:
        model = nn.SyncBatchNorm.convert_sync_batchnorm(model)
    objective: Any = Objective(model, cfg).to(device)
    if WORLD > 1:
        objective = nn.parallel.DistributedDataParallel(objective, gradient_as_bucket_view=True)
        objective.broadcast_buffers = False  # only evaluation reads BatchNorm's statistics, and it sends them itself
        if device.type == "cpu" and WORLD > 2:  # a sum of two has no order
            objective.register_comm_hook(None, mean_in_rank_order)
    forward = torch.compile(objective) if cfg.compile else objective
    dtype = torch.float32 if cfg.dtype == "auto" else getattr(torch, cfg.dtype)
    if cfg.dtype == "auto" and device.type == "cuda":
        dtype = torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    optimizer, scaler = build_optimizer(model, cfg), torch.amp.GradScaler(device.type, enabled=dtype == torch.float16)
    if state:
        optimizer.load_state_dict(state["optimizer"])
        scaler.load_state_dict(state["scaler"] or scaler.state_dict())
    say(f"{out}: {sum(p.numel() for p in model.parameters()):,} parameters, {WORLD} rank(s), {device.type}, {dtype}")

    def best() -> dict:
        return (max if HIGHER_IS_BETTER else min)(history, key=lambda row: row[BEST_METRIC], default={})

    def save(*names: str) -> None:
        checkpoint = {"format": 1, "task": TASK, "step": step, "config": asdict(cfg), "facts": facts}
        checkpoint |= {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "scaler": scaler.state_dict()}
        checkpoint |= {"best": best().get(BEST_METRIC), "history": history, "skipped": skipped, "log_bytes": log_bytes}
        gather(lambda: write_checkpoint(checkpoint, [out / name for name in names]) if RANK == 0 else None)

    def log(split: str, values: dict, preview: np.ndarray | None = None) -> None:
        nonlocal log_bytes
        if writer:
            with (out / "metrics.jsonl").open("a") as file:
                print(json.dumps({"step": step, "split": split} | values), file=file)
                log_bytes = file.tell()
            for key, value in values.items():
                if not isinstance(value, dict):
                    writer.add_scalar(f"{split}/{key}", value, step)
            if preview is not None:
                writer.add_image("preview", preview, step, dataformats="HWC")
                data.write_image(out / "preview.png", preview)
            writer.flush()

    def due(every: int) -> bool:
        return step == cfg.max_steps or (step > 0 and every > 0 and step % every == 0)

    def train_step(micro_batches: list[dict]) -> tuple[dict[str, float], bool]:
        """The step's figures, and whether any rank wants to stop."""
        torch.manual_seed(hash((cfg.seed, step, RANK)) % 2**32)  # so that dropout, too, resumes exactly
        optimizer.param_groups[0].update(schedule(step, cfg, history))
        totals: dict[str, Any] = {}
        for batch in micro_batches:
            with objective.no_sync() if WORLD > 1 and batch is not micro_batches[-1] else contextlib.nullcontext():
                with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
                    terms = forward(batch)
                scaler.scale(terms["loss"] / cfg.grad_accum).backward()
            totals = {key: totals.get(key, 0) + term.detach().float() / cfg.grad_accum for key, term in terms.items()}
        scaler.unscale_(optimizer)
        totals["grad_norm"] = nn.utils.clip_grad_norm_(model.parameters(), cfg.grad_clip or math.inf)
        stop = torch.full((), float(STOP.is_set() or time.monotonic() > deadline), device=device)
        report = torch.stack([stop, *totals.values()]) / WORLD
        if WORLD > 1:
            dist.all_reduce(report)
        stopping, *values = report.tolist()  # the step's one wait for the device
        if math.isfinite(sum(values)):
            optimizer.step()
        else:
            for buffer in model.buffers():
                buffer.nan_to_num_(0, 0, 0)  # BatchNorm's statistics would never recover
        scaler.update()
        optimizer.zero_grad()
        return dict(zip(totals, values)), stopping > 0

    for number in STOP_SIGNALS:
        signal.signal(number, lambda *_: STOP.set())
    if not state:
        save("last.pt")
    writer = start_records(out, cfg, sources, step, log_bytes) if RANK == 0 else None
    batches, stopping, last_sound_step = load_batches(train_set, cfg, step, device), False, step
    bar = tqdm(total=cfg.max_steps, initial=step, disable=RANK > 0, mininterval=0.5 if sys.stderr.isatty() else 30)
    recent, busy, since = [], 0.0, time.monotonic()
    with contextlib.closing(batches), bar, writer or contextlib.nullcontext(), contextlib.suppress(KeyboardInterrupt):
        while not stopping:
            if due(cfg.eval_every) and not (history and history[-1]["step"] == step):
                began = time.monotonic()
                metrics, preview = evaluate(model, val_items, cfg, facts, device)
                since += time.monotonic() - began
                history.append({"step": step} | metrics)
                log("val", metrics, preview)
                save(*["best.pt"] * (best() is history[-1]), "last.pt")
                say(f"step {step}: {BEST_METRIC} {metrics[BEST_METRIC]:.4g}")
            if step == cfg.max_steps:
                return history[-1]

            micro_batches, began = [next(batches) for _ in range(cfg.grad_accum)], time.monotonic()
            figures, stopping = train_step(micro_batches)
            step, busy = step + 1, busy + time.monotonic() - began
            bar.update()
            if math.isfinite(sum(figures.values())):
                recent.append(figures)
                last_sound_step = step
            else:
                skipped += 1
                if step - last_sound_step == 25 or skipped == cfg.max_steps:
                    raise UserError(f"no finite loss and gradient since step {last_sound_step}; try a lower --lr")
            if due(cfg.log_every) and recent:
                means, seconds = {k: float(np.mean([r[k] for r in recent])) for k in figures}, time.monotonic() - since
                speed = {"samples_per_s": len(recent) * cfg.batch_size / seconds, "idle_share": 1 - busy / seconds}
                recent, busy, since = [], 0.0, time.monotonic()
                log("train", means | speed | {"lr": optimizer.param_groups[0]["lr"], "skipped": skipped})
                bar.set_postfix(loss=means["loss"], refresh=False)
            keep = cfg.keep_every and step % cfg.keep_every == 0
            if stopping or keep or due(cfg.save_every) or due(cfg.eval_every):  # an evaluation may fail, so save first
                save(*[f"step_{step:07}.pt"] * keep, "last.pt")
    say(f"stopped at step {step}; the same command resumes")
    return {"step": step, "stopped": True}


def eval_or_predict(given: dict[str, Any], device: torch.device) -> dict | None:
    cfg = Config(**given)
    runs = Path(cfg.out_dir).glob("best.pt") if cfg.out_dir else RUNS.glob("*/best.pt")
    path = Path(cfg.ckpt) if cfg.ckpt else max(runs, key=os.path.getmtime, default=None)
    if path is None:
        raise UserError(f"no best.pt in {cfg.out_dir or RUNS}; train first, or give --ckpt")
    state = read_checkpoint(path)
    say(f"using {path}, step {state['step']}")
    inherited = set(IDENTITY) - {"debug", "val_data" if "data" in given else ""}
    cfg = Config(**{key: value for key, value in state["config"].items() if key in inherited} | given)
    model = build_model(cfg, state["facts"], pretrained=False).to(device).eval()
    load_weights(model, state["model"], path)
    if cfg.mode == "eval":
        for name in filter(None, (cfg.data, cfg.val_data)):
            if cfg.output and Path(cfg.output).resolve().is_relative_to(Path(name).resolve()):
                raise UserError(f"{cfg.output}: lies inside the data; choose another --output")
        items = load_data(cfg)[1]
        say(f"scoring {len(items)} validation items" + ("" if cfg.val_data else "; --val_data scores a whole folder"))
        return {"step": state["step"]} | evaluate(model, items, cfg, state["facts"], device)[0]
    if not cfg.output:
        raise UserError("predict needs --output=FOLDER")
    if RANK == 0:
        torch.no_grad()(predict)(model, cfg, state["facts"], device)
        say(f"wrote {cfg.output}")
    return None


def main() -> None:
    given: dict[str, Any] = {}
    threading.excepthook = lambda _: None  # TensorBoard's thread hands its error to ours; once is enough
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # as Ctrl-C, so that partial files are removed
    try:
        given = configurator.parse(Config, sys.argv[1:])
        cfg = Config(**given)
        device = set_up_device(cfg)
        torch.set_anomaly_enabled(cfg.debug)
        result = train(cfg, device) if cfg.mode == "train" else eval_or_predict(given, device)
        if result and RANK == 0:
            print(json.dumps(result))
        if result and WORLD > 1:
            dist.barrier()  # gloo's threads abort the process if they still hold tensors when Python exits
    except KeyboardInterrupt:
        sys.exit("interrupted")
    except (UserError, OSError, RuntimeError) as error:
        peer_died = isinstance(error, RuntimeError) and WORLD > 1 and re.search("gloo|NCCL", str(error))
        if given.get("debug") or (isinstance(error, RuntimeError) and not peer_died):
            raise
        cause = str(error).strip().rpartition("UserError: ")[2].splitlines()[0]  # a worker's error comes wrapped
        sys.exit(f"error: lost contact with another rank ({cause})" if peer_died else f"error: {cause}")
    if WORLD > 1:
        dist.destroy_process_group()  # not after an error: NCCL would wait for the other ranks


if __name__ == "__main__":
    main()
