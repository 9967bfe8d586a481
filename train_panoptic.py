"""Panoptic segmentation from a few labels: heads on frozen DINOv2, then a fast student on their pseudo-labels.

The paper is Kaeppeler et al., "SPINO" (ICRA 2024):

    python train_panoptic.py config/panoptic_paper_cpu.py --data=streets
    python train_panoptic.py --mode=predict --input=streets --output=pseudo
    python train_panoptic.py config/panoptic_paper_cpu.py config/panoptic_paper_student_cpu.py \\
        --data=streets --pseudo_labels=pseudo

Ours adds a small U-Net on the pixels, parts objects by their depth, and sees small ones in tiles:

    python train_panoptic.py                                            # built-in scenes; downloads DINOv2
    python train_panoptic.py config/panoptic_cpu.py --data=cells --shots=10
    torchrun --nproc_per_node=4 train_panoptic.py config/panoptic_gpu.py --data=cells
    python train_panoptic.py --mode=predict --ckpt=pretrained --input=nuclei.tif --output=result

The shots are the labelled training images. A view is what the network sees at once: a whole scene, or one tile of it.
Things are counted and stuff is not; void pixels have no class. Data layouts: docs/panoptic.md.
"""

import contextlib
import datetime
import functools
import io
import math
import os
import sys
import time
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from filelock import FileLock
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel as DDP

import configurator
import data
import migrate
import models
from configurator import Amount, Beta, Count, Share, UserError, Whole

TASK = "panoptic"
BEST_METRIC = "pq"  # chooses best.pt
HIGHER_IS_BETTER = True


@dataclass
class Config:
    # Both stages
    stage: Literal[1, 2] = 1  # 1: the teacher, heads on a frozen backbone; 2: the one-pass student
    shots: str = "10"  # the labelled images to learn from: a number, a file that lists them, or all
    channel: Whole = 0  # of each image, read only this one, counted from 1, as grey; 0: all
    backbone: str = "small"  # DINOv2's size (small, base, tiny), or a model of timm; none: for our student
    weights: str = ""  # of the backbone: a .safetensors file or a hub name; empty: its usual ones
    view: tuple[Count, Count] = (336, 336)  # height and width that a scene is scaled to cover, or of a tile
    object_size: Whole = 18  # small objects are scaled to about this many pixels across, and tiled; 0: never
    pixel_scale: Annotated[float, 0, 16] = 0.0  # tile any image at this many times its size; 0: the model chooses
    crop: Whole = 96  # side of the part of a view that a sample trains on; 0: all of it
    min_zoom: Annotated[float, 0.1, 1] = 0.6  # a view shows at least this fraction of a side; tiles zoom in too
    jitter: Share = 0.3  # random change of brightness, contrast and saturation, and a quarter as much of hue
    turns: bool | None = None  # also transpose and flip upside down, for images that have no up; None: in tiles
    exposure: Share = 0.3  # random change of gamma, gain, black level and noise, as between microscopes
    defect_share: Share = 0.0  # of the views: with shading, grain, margins, lettering, and one object or none
    contrast_window: Whole = 56  # the U-Nets see the contrast within this many pixels; 0: the plain pixels
    hardest: Share = 1.0  # the semantic loss counts this fraction of each image's pixels, those of the highest loss
    balance: Share = 0.0  # and weighs a class by its frequency to the power of minus this
    # Stage 1
    boundary_loss: Literal["depth", "plain"] = "depth"  # distance to the outline; published: on a rim or not
    normed: bool = True  # read DINOv2 after its last LayerNorm; published: before
    views: Count = 6  # fixed augmented views of each image, whose features are cached
    view_jitter: Share = 0.3  # as jitter, but fixed for each view, so that the backbone sees it
    pasting: Share = 0.3  # copy-paste in half of the views: of up to 4 objects and this fraction of a view's own
    hidden: Count = 64  # width of the heads
    semantic_widths: tuple[Count, ...] = ()  # of that head's layers; empty: hidden, hidden, two thirds of it
    boundary_widths: tuple[Count, ...] = ()  # the same for the other head
    dropout: Beta = 0.3  # of the backbone's channels
    detail: Whole = 16  # width of the U-Net on the pixels; 0: none, as published
    points: Count = 1024  # pixels of a sample at which the loss is taken
    rim: Count = 2  # pixels of a view: nearer than this to another instance is boundary
    # Stage 2
    student: Literal["unet", "any_scale", "decoders", "adapter"] = "unet"  # ours, and as shipped; SPINO's two
    width: Count = 16  # of its finest level
    sigma: Count = 3  # of a centre's peak, in pixels of a view
    pseudo_labels: str = ""  # the folder that predict wrote for the unlabelled images
    restain_share: Share = 0.0  # any_scale: of the samples, those that get another stain or colour
    photo_share: Share = 0.0  # any_scale: those that are everyday photos, in which there is nothing to count
    # From maps to segments: these may change after training. For a threshold of None, see `calibrate`
    scales: tuple[Count, ...] = (1,)  # at scale n the teacher sees n x n parts of an image, each enlarged to the view
    boundary_scales: tuple[Count, ...] = ()  # the boundary head's own; empty: scales
    mirror: bool = True  # average with the answer for the mirrored image
    snap: Whole = 0  # rounds in which the classes' outlines move onto the image's edges
    interior: Share | None = None  # of the boundary head's answer, above which an instance's core lies
    min_confidence: Share | None = None  # segments of a lower mean probability are void
    min_area: Share | None = None  # of a scene or a tile: smaller things are void
    min_stuff_area: Share = 0.0  # of the same: smaller stuff is void
    # Data and training
    data: str = ""  # a folder; empty: built-in data
    val_data: str = ""  # empty: the validation split of data, or a stable tenth of it
    max_samples: Whole = 0  # train on a stable subset of this size; 0: all
    init_from: str = ""  # start from this checkpoint's weights, with a fresh optimiser
    max_steps: Count = 200  # length of the schedule
    batch_size: Count = 8  # global: split over ranks and micro-steps
    grad_accum: Count = 1  # micro-steps in a step
    lr: Amount = 3e-3  # peak learning rate
    muon: Amount = 3.0  # the 3x3 convolutions learn by Muon, at this multiple of lr; 0: by AdamW, like the rest
    betas: tuple[Beta, Beta] = (0.9, 0.99)  # of AdamW
    schedule: Literal["cosine", "step", "poly"] = "cosine"  # step: x0.1 after 5/6 of the run; poly: power 0.9
    warmup_steps: Whole = 20  # linear
    weight_decay: Amount = 0.05  # decoupled
    grad_clip: Amount = 1.0  # largest gradient norm; 0: no limit
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"  # auto: half precision on CUDA only
    seed: Whole = 0  # of the first weights and of every sample
    debug: bool = False  # anomaly detection, tracebacks and a short evaluation, in a run folder of its own
    # Operational
    mode: Literal["train", "eval", "predict"] = "train"  # eval and predict start from a checkpoint's settings
    out_dir: str = ""  # empty: out/<script>/<presets and flags>-<hash of settings and source>
    ckpt: str = ""  # for eval and predict: a file, or pretrained; empty: the only one that can be meant
    max_minutes: Amount = 0.0  # save and stop after this long; 0: no limit
    device: Literal["auto", "cpu", "cuda"] = "auto"  # auto: CUDA if every rank can have a GPU
    compile: bool = False  # torch.compile the training step
    num_workers: Whole = 0  # loader processes for each rank
    cache_dir: str = ""  # keep decoded samples here, and empty it yourself; empty: they last for one job
    cache_gb: Amount = 2.0  # bound of the cache of the backbone's features, for each rank
    log_every: Whole = 50  # steps; 0: only at the end
    eval_every: Whole = 5000  # steps; 0: only at the end
    save_every: Whole = 500  # steps; 0: only with an evaluation or a stop
    keep_every: Whole = 0  # steps between numbered checkpoints; 0: none
    input: str = ""  # predict: an image, or a folder of them
    void_mask: str = ""  # predict: a picture that is white where every image is void, as on a car's own bonnet
    output: str = ""  # the folder that predict, or eval, writes to


# These settings may change when a run resumes. Every other one is part of the run's name.
OPERATIONAL = {*data.OPERATIONAL, "cache_gb", "void_mask"}
# --init_from brings these along.
MODEL_SETTINGS = {"stage", "backbone", "contrast_window", "object_size", "student", "width", "sigma"}
MODEL_SETTINGS |= {"boundary_loss", "normed", "hidden", "semantic_widths", "boundary_widths", "detail"}
FIXED_FACTS: tuple[str, ...] = ("categories",)  # facts about the data that may not change when a run resumes

# ---- The model, the data and the optimiser

Model = models.Teacher | models.Student


def build_backbone(cfg: Config, pretrained: bool) -> Any:
    """A module that maps images [B, 3, H, W] to features [B, its `width`, h, w]."""
    if cfg.backbone in ("small", "base", "tiny"):
        return models.dinov2(cfg.backbone, cfg.weights, pretrained)
    return models.TimmBackbone(cfg.backbone, cfg.weights, pretrained)


def build_model(cfg: Config, facts: dict, pretrained: bool) -> Model:
    students = {"unet": models.UNetStudent, "any_scale": models.AnyScaleStudent}
    if (cfg.stage == 2 and cfg.student in students) != (cfg.backbone == "none"):
        raise UserError("--backbone=none and our students (--stage=2, --student=unet or any_scale) go together")
    if cfg.student == "any_scale" and not (cfg.stage == 2 and cfg.object_size):
        raise UserError("--student=any_scale needs --stage=2, and an --object_size above 0")
    if (cfg.restain_share or cfg.photo_share) and cfg.student != "any_scale":
        raise UserError("--restain_share and --photo_share need --student=any_scale")
    if cfg.backbone == "none":
        return students[cfg.student](facts, cfg.width, cfg.contrast_window)
    backbone = build_backbone(cfg, pretrained)
    if cfg.stage == 2:
        return models.PublishedStudent(facts, backbone, cfg.student == "adapter", cfg.width, cfg.sigma)
    if not cfg.scales:
        raise UserError("stage 1 needs at least one of --scales")
    usual = (cfg.hidden, cfg.hidden, 2 * cfg.hidden // 3 + 1)
    widths = [cfg.semantic_widths or usual, cfg.boundary_widths or usual]
    return models.Teacher(facts, backbone, widths, cfg.detail, cfg.contrast_window, cfg.normed)


def load_data(cfg: Config, known: dict) -> tuple[Any, list[data.Scene], dict]:
    """The training set, the validation items, and the facts that a checkpoint keeps of the data: classes and scale."""
    if cfg.void_mask:
        raise UserError("--void_mask is for predict; to train and score, make those pixels void in the labels")
    scenes, val, categories = data.split_scenes(cfg)
    scenes = [scene._replace(channel=cfg.channel) for scene in scenes]
    val = [scene._replace(channel=cfg.channel) for scene in val]
    if cfg.mode != "train":
        return None, val, {}
    shots, pool = data.shots_and_pool(scenes, cfg)
    data.say(f"{len(shots)} labelled and {len(pool)} pseudo-labelled images, {len(categories)} classes")

    facts, frequencies = data.measure_shots(shots, categories)
    facts |= data.choose_scale(facts, cfg)
    turns = facts["tiled"] if cfg.turns is None else cfg.turns  # cells have no up
    tile_scale = facts["pixel_scale"] if facts["tiled"] else 0
    rule = data.ViewRule(tuple(categories), cfg.view, cfg.min_zoom, turns, tile_scale)
    weights = frequencies.clip(min=1e-3) ** -cfg.balance  # rare classes count more
    weights /= (weights * frequencies).sum()  # their mean over the shots' pixels is 1
    return data.SceneSet(shots, pool, rule, weights.astype(np.float32)), val, facts


def build_optimizer(model: nn.Module, cfg: Config) -> torch.optim.Optimizer:
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    if not cfg.muon:
        return torch.optim.AdamW(trainable, cfg.lr, cfg.betas, weight_decay=cfg.weight_decay, fused=True)
    kernels = [parameter for parameter in trainable if parameter.shape[2:] == (3, 3)]
    others = [parameter for parameter in trainable if parameter.shape[2:] != (3, 3)]
    groups = [{"params": others}, {"params": kernels, "muon": True, "lr": cfg.muon * cfg.lr, "rounds": 4}]
    return models.Muon(groups, cfg.lr, cfg.betas, weight_decay=cfg.weight_decay, fused=True)


def schedule(step: int, cfg: Config, history: list[dict]) -> dict[str, float]:
    """The optimiser's settings at a step. `history` holds the evaluations so far."""
    progress = step / cfg.max_steps
    if cfg.schedule == "cosine":
        decay = (1 + math.cos(math.pi * progress)) / 2
    elif cfg.schedule == "step":
        decay = 0.1 if progress >= 5 / 6 else 1.0
    else:
        decay = (1 - progress) ** 0.9
    warmup = min((step + 1) / (cfg.warmup_steps + 1), 1)
    return {"lr": cfg.lr * decay * warmup}


# ---- The paper: stage 1 fits two heads on frozen features; stage 2 trains a student on their labels

LABELLED_SHARE = 1 / 4  # of a batch comes from the shots, if there are pseudo-labels
BOUNDARY_WEIGHT = 4  # this and the next two are beside a semantic loss of weight 1
CENTRE_WEIGHT = 40
OFFSET_WEIGHT = 0.5
MAX_CHANNELS = 4096  # a sample's dropout mask is this long, and the step cuts it to the backbone's width


def make_sample(train_set: data.SceneSet, cfg: Config, step: int, position: int, rng: np.random.Generator) -> dict:
    is_labelled = not train_set.pool or position < math.ceil(LABELLED_SHARE * cfg.batch_size)
    scenes = train_set.shots if is_labelled else train_set.pool
    number = int(rng.integers(len(scenes)))
    variant = int(rng.integers(cfg.views))  # which of that scene's fixed views
    size = np.minimum(cfg.crop, cfg.view) if cfg.crop else np.array(cfg.view)  # of the crop: (height, width)
    if cfg.stage == 2:
        draw = data.any_scale_sample if cfg.student == "any_scale" else data.student_sample
        return draw(train_set, scenes[number], size, cfg, rng)
    sample = data.teacher_sample(train_set, number, variant, size, cfg, rng)
    sample["kept"] = rng.random((MAX_CHANNELS, 1, 1)) >= cfg.dropout  # drawn here, so that ranks do not matter
    return sample


def hardest_pixel_loss(logits: Tensor, classes: Tensor, fraction: float, weight: Tensor | float = 1.0) -> Tensor:
    """Bootstrapped cross-entropy, image by image, so that how a batch is split does not matter. Void counts as 0."""
    losses = weight * F.cross_entropy(logits.float(), classes.long(), ignore_index=-1, reduction="none")
    losses = losses.flatten(1)  # [B, pixels]
    count = max(int(fraction * losses.shape[1]), 1)
    return losses.topk(count, sorted=False).values.mean()


def masked_mean(losses: Tensor, mask: Tensor) -> Tensor:
    """Image by image, and then over the batch."""
    totals = (losses * mask).flatten(1).sum(1)
    counts = mask.flatten(1).sum(1).clamp(min=1)
    return (totals / counts).mean()


class Objective(nn.Module):
    """A batch to its named loss terms. Every pass of a step is inside this one forward, as DDP needs."""

    def __init__(self, model: Any, cfg: Config) -> None:
        super().__init__()
        self.model = model
        self.cfg = cfg
        self.cache: dict[str, Tensor] = {}  # the backbone's features of the fixed views
        self.features = torch.compiler.disable(self.cached_features)  # or each new key would compile the step again

    def cached_features(self, batch: dict) -> Tensor:
        """One view at a time, and always rounded, so that a hit and a miss give the same bits."""
        maps = []
        for key, view, jitter in zip(batch["key"], batch["view"], batch["view_jitter"]):
            features = self.cache.get(key)
            if features is None:
                image = models.jitter_colours(models.to_float(view[None]), jitter[None])
                features = self.model.encode(image).half()  # [1, D, h, w]
                if (len(self.cache) + 1) * features.nbytes <= self.cfg.cache_gb * 1e9:
                    self.cache[key] = features
            maps.append(features.float())
        return torch.cat(maps)

    def teacher_terms(self, pixels: Tensor, batch: dict) -> dict[str, Tensor]:
        """`batch` stacks what data.teacher_sample gives: targets and weights [B, N] at N points of each crop."""
        features = self.features(batch)  # [B, D, h, w]
        kept = batch["kept"][:, : features.shape[1]]  # [B, D, 1, 1]: channel dropout
        features = features * kept / (1 - self.cfg.dropout)
        logits = self.model(features, pixels, batch["places"], batch["pixel_places"]).float()  # [B, N, classes + 1]
        boundary = F.binary_cross_entropy_with_logits(logits[..., -1], batch["interior"], reduction="none")
        class_logits = logits[..., :-1].mT  # [B, classes, N]
        return {
            "boundary": BOUNDARY_WEIGHT * (boundary * batch["boundary_weight"]).mean(),
            "semantic": hardest_pixel_loss(class_logits, batch["classes"], self.cfg.hardest, batch["semantic_weight"]),
        }

    def student_terms(self, pixels: Tensor, batch: dict) -> dict[str, Tensor]:
        logits, centre, offset, *scale = self.model(pixels)
        centre_errors = (centre[:, 0] - batch["centre"]) ** 2  # [B, H, W]
        offset_errors = (offset - batch["offset"]).abs().sum(1)
        terms = {
            "centre": CENTRE_WEIGHT * masked_mean(centre_errors, batch["instances"] >= 0),  # neither void nor crowd
            "offset": OFFSET_WEIGHT * masked_mean(offset_errors, batch["instances"] > 0),  # only on instances
            "semantic": hardest_pixel_loss(logits, batch["classes"], self.cfg.hardest, batch["semantic_weight"]),
        }
        if scale:  # only any_scale has this output
            terms |= scale_terms(scale[0], batch)
        return terms

    def forward(self, batch: dict) -> dict[str, Tensor]:
        pixels = models.to_float(batch["pixels"])  # [B, 3, H, W]
        if self.cfg.stage == 2 or self.cfg.detail:  # the published teacher reads only the features
            pixels = models.jitter_colours(pixels, batch["jitter"])
        terms = self.teacher_terms(pixels, batch) if self.cfg.stage == 1 else self.student_terms(pixels, batch)
        return {"loss": torch.stack(list(terms.values())).sum(), **terms}


# ---- Ours: finding the scale, and the thresholds. Depths and pasting are in data.py, and U-Nets in models.py

SCALE_WEIGHT = 0.7  # of each of the two terms below


def scale_terms(scale: Tensor, batch: dict) -> dict[str, Tensor]:
    """The Laplace likelihood of the objects' size, and the cross-entropy of telling a photo from a micrograph."""
    octaves, log_precision, is_photo = scale.unbind(1)  # each [B, H, W]
    errors = (octaves - batch["octaves"][:, None, None]).abs()
    surprise = errors * log_precision.exp() - log_precision
    size = masked_mean(batch["size_weight"] * surprise, batch["size_weight"] > 0)
    truth = batch["is_photo"][:, None, None].expand_as(is_photo)
    photo = F.binary_cross_entropy_with_logits(is_photo, truth.float())
    return {"size": SCALE_WEIGHT * size, "photo": SCALE_WEIGHT * photo}


def prepare(model: Model, cfg: Config, image: np.ndarray) -> tuple[np.ndarray, Config]:
    """An image as the model is to see it, and the settings with its scale."""
    image, scale = model.prepare(image, cfg)
    return image, replace(cfg, pixel_scale=scale)


def calibrate(model: Model, train_set: data.SceneSet, cfg: Config, device: torch.device) -> dict:
    """Before each evaluation: the thresholds. The network has no say in them, as it knows the shots by heart."""
    fractions: list[float] = []  # the labelled objects' areas, as min_area counts them
    scale = train_set.rule.tile_scale
    for _, label in data.read_scenes(train_set.shots[: data.MEASURED_SHOTS], model.categories):
        areas = data.object_areas(label, model.categories)
        unit = math.prod(cfg.view) / scale**2 if scale else label.ids.size
        fractions.extend(areas[areas > 0] / unit)
    min_area = float(np.quantile(fractions, 0.1)) if fractions else 0.0
    if scale:
        min_area /= 4  # the edge of a field cuts many small objects
    return {"thresholds": {"interior": 0.5, "min_confidence": 0.8, "min_area": min_area}}


# ---- Evaluate


def read_item(scene: data.Scene, cfg: Config, facts: dict) -> tuple:
    """All the file reading of one validation item: its image and its label."""
    return data.read_scene(scene, data.as_categories(facts["categories"]))


def score(
    model: Model, scene: data.Scene, index: int, cfg: Config, device: torch.device, loaded: tuple
) -> tuple[dict, dict]:
    """The scores of one validation item, and its pictures for the preview, by title."""
    image, truth = loaded
    shown, cfg = prepare(model, cfg, image)
    bands = list(models.image_maps(model, shown, cfg))
    guess, confidences = models.to_segments(model, bands, image.shape, cfg)

    probabilities = torch.cat(bands, 1)[: len(model.categories)]
    height, width = probabilities.shape[1:]
    classes = truth.classes.astype(np.int32)[truth.ids]  # [H, W]
    classes = data.resize(classes, height, width, nearest=True)
    logits = (probabilities + 1e-9).log()
    loss = hardest_pixel_loss(logits[None], torch.tensor(classes, device=device)[None], cfg.hardest)

    row = {
        "counts": data.count_matches(guess, truth),
        "baseline_counts": data.count_matches(data.all_background(truth, model.categories), truth),
        "val_loss": loss.item(),
    }
    if cfg.mode == "eval" and cfg.output:
        objects = data.describe_objects(guess, confidences, model.categories, cfg.pixel_scale)
        row |= data.save_objects(Path(cfg.output), scene, image, objects)
    return row, {
        "image": image,
        "result": data.paint_segments(image, guess),
        "truth": data.paint_segments(image, truth),
    }


def summarize(rows: list[dict], facts: dict) -> dict:
    categories = data.as_categories(facts["categories"])
    counts = [row["counts"] for row in rows]
    metrics = data.panoptic_quality(counts, categories)
    baseline = data.panoptic_quality([row["baseline_counts"] for row in rows], categories)
    data.say_outcome(counts, categories)
    per_class = metrics.pop("per_class")
    metrics |= {f"baseline_{key}": baseline[key] for key in metrics}
    metrics["val_loss"] = float(np.mean([row["val_loss"] for row in rows]))
    metrics["per_class"] = per_class
    return metrics


def save_scores(folder: Path, items: list, rows: list[dict], facts: dict) -> None:
    """Eval also leaves the summaries that predict does."""
    data.save_scores(folder, items, rows, facts)
    data.save_object_tables(folder, data.as_categories(facts["categories"]), rows)


# ---- Predict


@torch.no_grad()
def find_objects(model: Model, cfg: Config, image: np.ndarray) -> data.Objects:
    """Segment one uint8 RGB image [H, W, 3] of any size."""
    if image.dtype != np.uint8 or image.ndim != 3 or image.shape[2] != 3:
        raise UserError(f"expected uint8 [H, W, 3], as data.read_image gives, not {image.dtype} {list(image.shape)}")
    shown, cfg = prepare(model, cfg, image)
    label, confidences = models.to_segments(model, models.image_maps(model, shown, cfg), image.shape, cfg)
    return data.describe_objects(label, confidences, model.categories, cfg.pixel_scale)


def predict(model: Model, cfg: Config, facts: dict, device: torch.device) -> None:
    from predict.panoptic import segment_files

    segment_files(functools.partial(find_objects, model, cfg), model, cfg)


# ---- Train: from here on, all the scripts are the same

RANK = int(os.environ.get("RANK", 0))  # torchrun sets these two
WORLD = int(os.environ.get("WORLD_SIZE", 1))
RUNS = Path("out", Path(__file__).stem)
SOURCES = data.loaded_sources(Path(__file__))  # this file, and the modules that it has imported
PATIENCE = 25  # steps in a row with a NaN before the run gives up; float16's scaler needs up to 16 to find its range


def train(given: dict, device: torch.device, cleanup: contextlib.ExitStack) -> dict:
    """Train to max_steps, or until told to stop. `given` holds the command line's settings."""
    cfg = Config(**given)
    deadline = time.monotonic() + 60 * (cfg.max_minutes or math.inf)
    out, state = open_run(given, cleanup)  # the folder, and its last checkpoint: empty if the run is new
    step = state.get("step", 0)
    skipped = state.get("skipped", 0)
    history = state.get("history", [])  # one row for each evaluation

    # A resumed run has its own settings, and a new one those of the network that it starts from.
    start = state or (read_checkpoint(cfg.init_from) if cfg.init_from else {})
    if start.get("retired"):
        raise UserError(f"{out if state else cfg.init_from}: {start['retired']}")
    inherited = identity(start.get("config", {}))
    if not state:
        inherited = {key: inherited[key] for key in MODEL_SETTINGS if key in inherited}
    cfg = Config(**inherited | given)

    # Data. A bad validation file stops the run now, and not in an hour.
    train_set, val_items, facts = load_data(cfg, start.get("facts", {}))
    digests = data.digest_files(identity(asdict(cfg))) if RANK == 0 else {}
    if state:
        check_same_run(out, state, cfg, data.plain(facts), digests)
    elif (cfg.data or cfg.val_data) and not cfg.debug:
        read = functools.partial(read_item, cfg=cfg, facts=facts)
        data.check_files(read, val_items[RANK::WORLD], cfg.num_workers)
    facts = state.get("facts", data.plain(facts))

    # Model. DDP and compile wrap the objective, so `model` stays the bare network that is scored and saved.
    torch.manual_seed(cfg.seed)
    model = build_model(cfg, facts, pretrained=not start)
    if start:
        models.load_weights(model, start, adopt=not state)
    if device.type == "cuda" and WORLD > 1:
        model = nn.SyncBatchNorm.convert_sync_batchnorm(model)
    objective = Objective(model, cfg).to(device)
    if any(row["step"] == cfg.max_steps for row in history):
        data.say(f"{out}: has finished, so it is only scored again")
        metrics, _ = evaluate(model, val_items, cfg, facts, device)
        return {"step": step, **metrics, "out_dir": str(out)}

    # Optimiser and precision. Each group follows the schedule at its own multiple of cfg.lr, unless it has "fixed_lr".
    optimizer = build_optimizer(model, cfg)
    owned = set(model.parameters())
    if others := [weight for weight in objective.parameters() if weight.requires_grad and weight not in owned]:
        optimizer.add_param_group({"params": others})  # such as a critic's
    multiples = [group["lr"] / (cfg.lr or 1) for group in optimizer.param_groups]
    dtype = torch.float32 if cfg.dtype == "auto" else getattr(torch, cfg.dtype)
    if cfg.dtype == "auto" and device.type == "cuda":
        dtype = torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    scaler = torch.amp.GradScaler(device.type, enabled=dtype == torch.float16)  # otherwise it does nothing
    if state:
        objective.load_state_dict(state["extras"], strict=False)
        optimizer.load_state_dict(state["optimizer"])
        scaler.load_state_dict(state["scaler"] or scaler.state_dict())
    ddp: Any = DDP(objective, gradient_as_bucket_view=True) if WORLD > 1 else objective
    ddp.broadcast_buffers = False  # only evaluation reads BatchNorm's statistics
    torch._functorch.config.backward_pass_autocast = "off"  # or compile would undo models.full_precision backwards
    forward = torch.compile(ddp) if cfg.compile else ddp

    def best_score() -> float | None:
        scores = [row[BEST_METRIC] for row in history if math.isfinite(row[BEST_METRIC])]
        return (max if HIGHER_IS_BETTER else min)(scores, default=None)

    def save(name: str) -> None:
        if RANK > 0:
            return
        extras = {key: x for key, x in objective.state_dict().items() if not key.startswith("model.")}
        checkpoint = {"format": 1, "release": data.RELEASE, "task": TASK, "step": step, "config": asdict(cfg)}
        checkpoint |= {"facts": facts, "model": model.state_dict(), "extras": extras}
        checkpoint |= {"optimizer": optimizer.state_dict(), "scaler": scaler.state_dict(), "skipped": skipped}
        checkpoint |= {"history": history, "best": best_score(), "digests": digests}
        content = io.BytesIO()  # on a file, torch.save would report a full disk obscurely
        torch.save(checkpoint, content)
        data.write_bytes(out / name, content.getvalue())  # under another name, synced, and then renamed

    def due(every: int) -> bool:
        return step == cfg.max_steps or (step > 0 and every > 0 and step % every == 0)

    stop = data.stop_on_signals()  # Ctrl-C and its like now finish the step, save and leave
    sampler = functools.partial(make_sample, train_set, cfg)
    batches = cleanup.enter_context(data.load_batches(sampler, cfg, step, device))
    save("last.pt")
    log = cleanup.enter_context(data.Log(out, step, history, asdict(cfg), SOURCES, BEST_METRIC))
    size = sum(weight.numel() for weight in owned)
    data.say(f"{out}: from step {step}, {size:,} parameters, {WORLD} rank(s), {device.type}, {dtype}")
    failures = 0  # steps in a row that met a NaN

    while True:
        # Evaluate, unless the checkpoint that we resumed from already has this step's scores.
        if due(cfg.eval_every) and not any(row["step"] == step for row in history):
            with log.paused():
                for buffer in model.buffers() if WORLD > 1 else ():
                    dist.broadcast(buffer, 0)  # score the BatchNorm statistics that are saved
                facts |= calibrate(model.eval(), train_set, cfg, device)
                metrics, preview = evaluate(model, val_items, cfg, facts, device)
                model.train()
            log.write("val", step, metrics, preview)
            earlier_best = best_score()
            history.append({"step": step} | metrics)
            if best_score() != earlier_best:
                save("best.pt")
            save("last.pt")
        if step == cfg.max_steps:
            return history[-1] | {"out_dir": str(out)}

        # This step's data, seed and learning rate. All three follow from `step`, so a resume is exact.
        micro_batches = [next(batches) for _ in range(cfg.grad_accum)]
        torch.manual_seed(hash((cfg.seed, step, RANK)) % 2**32)  # for dropout
        settings = schedule(step, cfg, history)
        for group, multiple in zip(optimizer.param_groups, multiples):
            if not group.get("fixed_lr"):
                group.update(settings, lr=settings["lr"] * multiple)

        # Forward and backward.
        statistics = [buffer.clone() for buffer in objective.buffers()]  # BatchNorm's, which a NaN would ruin
        totals: dict[str, Tensor] = {}
        for batch in micro_batches:
            ddp.require_backward_grad_sync = batch is micro_batches[-1]  # average over the ranks once a step
            with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
                terms = forward(batch)
            scaler.scale(terms["loss"] / cfg.grad_accum).backward()
            for name, term in terms.items():
                totals[name] = totals.get(name, 0) + term.detach().float() / cfg.grad_accum
        scaler.unscale_(optimizer)
        totals["grad_norm"] = nn.utils.clip_grad_norm_(objective.parameters(), cfg.grad_clip or math.inf)

        # The ranks agree on the figures and on whether to stop. This is the step's one wait for the device.
        wants_to_stop = stop.is_set() or time.monotonic() > deadline
        totals["stop"] = torch.full((), float(wants_to_stop), device=device)
        means = torch.stack(list(totals.values())) / WORLD
        if WORLD > 1:
            dist.all_reduce(means)
        figures = dict(zip(totals, means.tolist()))
        stopping = figures.pop("stop") > 0

        # Update the weights, or skip the step on every rank if any of them met a NaN.
        if math.isfinite(sum(figures.values())):
            optimizer.step()
            failures = 0
        else:
            for buffer, before in zip(objective.buffers(), statistics):
                buffer.copy_(before)
            failures += 1
            skipped += 1
        scaler.update()
        optimizer.zero_grad()
        step += 1
        if failures == min(PATIENCE, cfg.max_steps):
            raise UserError(f"no finite loss since step {step - failures}; resume with a lower --lr, --out_dir={out}")

        # Log and save. A save comes before each evaluation, so a kill during one loses nothing.
        log.add(figures)
        if due(cfg.log_every):
            log.write_means(step, lr=optimizer.param_groups[0]["lr"], skipped=skipped)
        if cfg.keep_every and step % cfg.keep_every == 0:
            save(f"step_{step:07}.pt")
        if stopping or due(cfg.save_every) or due(cfg.eval_every):
            save("last.pt")
        if stopping:
            return {"step": step, "stopped": True}


@torch.no_grad()
def evaluate(model: Any, items: list, cfg: Config, facts: dict, device: torch.device) -> tuple[dict, list]:
    """The metrics of the validation items, in float32, and six rows of pictures. Each rank scores its share."""
    model.eval()
    items = items[:8] if cfg.debug else items
    preview_every = math.ceil(len(items) / 6)
    share = []
    read = functools.partial(read_item, cfg=cfg, facts=facts)
    with data.read_ahead(read, items[RANK::WORLD], cfg.num_workers) as contents:
        for loaded, i in zip(contents, range(RANK, len(items), WORLD)):
            row, pictures = score(model, items[i], i, cfg, device, loaded)
            share.append((i, row, data.titled_row(pictures) if i % preview_every == 0 else None))
    shares = [share] * WORLD
    if WORLD > 1:
        dist.all_gather_object(shares, share)
    results = sorted(result for part in shares for result in part)  # in the items' order
    rows = [row for _, row, _ in results]

    if cfg.mode == "eval" and cfg.output and RANK == 0:
        save_scores(Path(cfg.output), items, rows, facts)
    metrics = data.plain(summarize(rows, facts))
    has_sound_weights = all(weight.isfinite().all() for weight in model.parameters())
    if not has_sound_weights or not math.isfinite(metrics.get("val_loss", 0)):
        metrics[BEST_METRIC] = math.nan  # NaN answers, once rounded to pixels or labels, would still get a score
    return metrics, [preview for _, _, preview in results[::preview_every]]


def identity(settings: dict) -> dict:
    """Those of the settings that make a run what it is."""
    names = vars(Config()).keys() - OPERATIONAL
    return {key: settings[key] for key in sorted(settings) if key in names}


def open_run(given: dict, cleanup: contextlib.ExitStack) -> tuple[Path, dict]:
    """Rank 0 locks the run's folder, and sends its last checkpoint to the others."""
    cfg = Config(**given)
    out = data.name_run(RUNS, identity(given), SOURCES)  # so the same command resumes, and an edit starts afresh
    if cfg.out_dir:
        out = Path(cfg.out_dir, "debug" if cfg.debug else "")
    found: list[dict] = [{}]
    if RANK == 0:
        try:
            cleanup.enter_context(FileLock(out / ".lock", timeout=0))
        except TimeoutError as error:
            raise UserError(f"{out}: another run is using it; stop that, or choose another --out_dir") from error
        if (out / "last.pt").exists():
            found = [read_checkpoint(out / "last.pt")]
        elif any((out / name).exists() for name in ("best.pt", "config.py", "metrics.jsonl", "source")):
            raise UserError(f"{out}: holds a run's files but no last.pt; choose another --out_dir")
    cleanup.enter_context(data.sample_cache(out, cfg.cache_dir))
    if WORLD > 1:
        dist.broadcast_object_list(found)
    never_began = found[0].get("step") == 0 and "optimizer" in found[0]  # so mended data or settings are welcome
    return out, {} if never_began else found[0]


def check_same_run(out: Path, state: dict, cfg: Config, facts: dict, digests: dict) -> None:
    """A run goes on only as it began. Its length may change, and the rate of the steps that are left."""
    if "optimizer" not in state:
        raise UserError(f"{out / 'last.pt'}: lacks the optimiser's state, so it cannot resume; use it as --init_from")
    if state["step"] > cfg.max_steps:
        raise UserError(f"{out}: is at step {state['step']}, past --max_steps={cfg.max_steps}")
    may_change = {"max_steps", "lr"} if state["step"] < cfg.max_steps else {"max_steps"}
    began = identity(state["config"])
    changes = [f"{key}={began[key]!r}" for key in began if key not in may_change and getattr(cfg, key) != began[key]]
    changes += [f"other files in --{key}" for key in digests if state["digests"].get(key, digests[key]) != digests[key]]
    changes += [f"other {key}" for key in FIXED_FACTS if data.plain(state["facts"].get(key)) != facts.get(key)]
    if changes:
        raise UserError(f"{out}: holds a run with {', '.join(changes)}; choose another --out_dir")


def read_checkpoint(name: str | Path) -> dict:
    path = Path(models.__file__).parent / f"weights/{TASK}.pt" if name == "pretrained" else Path(name)
    with data.opening_checkpoint(path):
        state = dict(torch.load(path, map_location="cpu", weights_only=True))
    return migrate.upgrade(state, TASK, path)


def restore(state: dict, given: dict, device: str | torch.device) -> tuple[Any, Config]:
    """A checkpoint's model, ready to answer, and its settings under those that were given."""
    torch.backends.cudnn.allow_tf32 = False  # as in set_up_device
    inherited: dict = identity(state["config"]) | {"debug": False}
    if "data" in given:
        inherited["val_data"] = ""  # new data has a new validation set
    cfg = Config(**inherited | given)
    model = state["network"]() if "network" in state else build_model(cfg, state["facts"], pretrained=False)
    models.load_weights(model, state)
    return model.to(device).eval(), cfg


def load(ckpt: str | Path = "pretrained", device: str = "cpu", **settings: object) -> tuple[Any, Config]:
    """For use from Python: the model and the settings of a checkpoint, as predict has them."""
    return restore(read_checkpoint(ckpt), settings | {"mode": "predict"}, device)


def set_up_device(cfg: Config) -> torch.device:
    """Choose this rank's device, and join the other ranks."""
    torch.backends.cudnn.allow_tf32 = False  # TF32 keeps 10 of float32's 23 bits: too few for geometry and scores
    torch.backends.cudnn.benchmark = cfg.mode == "train"
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    ranks_here = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    device = torch.device("cpu")
    if cfg.device != "cpu" and gpus >= ranks_here:
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        torch.cuda.set_device(device)
        data.point_to_gpu_preset(TASK, cfg.mode)
    elif cfg.device == "cuda":
        raise UserError(f"--device=cuda needs a GPU for each rank: {gpus} usable for {ranks_here}")
    elif cfg.device == "auto":
        data.say(f"using the CPU: {gpus} usable GPU(s) for {ranks_here} rank(s)")
    if WORLD > 1:
        dist.init_process_group(
            "nccl" if device.type == "cuda" else "gloo",
            store=data.meet_ranks(device),
            rank=RANK,
            world_size=WORLD,
            device_id=device if device.type == "cuda" else None,
            timeout=datetime.timedelta(hours=12),  # a rank may wait out another's evaluation, or its long video
        )
    return device


def main() -> None:
    with data.plain_errors(), contextlib.ExitStack() as cleanup:
        given = configurator.parse(Config, sys.argv[1:])
        cfg = Config(**given)
        torch.set_anomaly_enabled(cfg.debug)
        if cfg.mode == "predict" and not cfg.output:
            raise UserError("predict needs --output=FOLDER")
        device = set_up_device(cfg)
        result = {}
        if cfg.mode == "train":
            result = train(given, device, cleanup)
        else:
            name = cfg.ckpt or data.only_checkpoint(RUNS, cfg.out_dir, cfg.mode)
            state = read_checkpoint(name)
            data.say(f"using {name}, step {state['step']}")
            model, cfg = restore(state, given, device)
        if cfg.mode == "eval":
            _, items, _ = load_data(cfg, state["facts"])
            with data.writing_results(cfg.output, cfg.data, cfg.val_data):
                metrics, _ = evaluate(model, items, cfg, state["facts"], device)
            result = {"step": state["step"], **metrics}
        if cfg.mode == "predict":
            with data.writing_results(cfg.output), torch.no_grad():
                predict(model, cfg, state["facts"], device)
            data.say(f"wrote {cfg.output}")
        if result and RANK == 0:
            print(data.to_json(result))
        if not math.isfinite(result.get(BEST_METRIC, 0)):
            raise UserError(f"the model's {BEST_METRIC} is nan; try a lower --lr or --dtype=float32")
        if WORLD > 1:
            dist.barrier()
            dist.destroy_process_group()  # not after an error: NCCL would wait for the other ranks


if __name__ == "__main__":
    main()
