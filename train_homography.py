"""Homography estimation: align two photographs, trained with or without labels.

    python train_homography.py                                          # built-in scenes
    python train_homography.py config/homography_cpu.py --data=photos
    torchrun --nproc_per_node=4 train_homography.py --loss=bihome
    python train_homography.py --mode=predict --input=a.jpg --target=b.jpg --output=result

After Koguciuk et al., "biHomE" (CVPRW 2021). Data layouts and figures: docs/homography.md.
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
from dataclasses import asdict, dataclass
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

TASK = "homography"
BEST_METRIC = "mace"  # chooses best.pt
HIGHER_IS_BETTER = False
Loss = Literal["l1", "mse", "smooth_l1", "photometric", "perceptual", "cosine", "triplet", "ihome", "bihome"]


@dataclass
class Config:
    # Method
    model: Literal["matcher", "detone", "zeng", "zhang"] = "matcher"  # or detone, zeng, zhang: the published ones
    width: Count = 32  # of the matcher
    depth: Literal[18, 34] = 18  # of the ResNet in the published estimators and in the loss network
    weights: str = "timm/resnet18.a1_in1k"  # of that ResNet: a hub name or a .safetensors file; empty: random
    learn_mask: bool = False  # for zhang and triplet: train the mask net; the published recipes fix it at 1
    loss: Loss = "l1"  # l1, mse, smooth_l1 read labels; photometric, perceptual, cosine, triplet, ihome, bihome do not
    match_weight: float = 20.0  # with labels, of the matcher's loss on each of its cells
    normalize: bool = True  # standardise patches and features in the label-free losses; the published ones do not
    margin: float = 1.0  # of the triplet and ihome losses
    mu: float = 0.01  # weight of the two directions' disagreement, in the triplet and bihome losses
    size: Count = 128  # of a patch; a multiple of 16
    rho: int = 32  # largest offset of a corner, in pixels
    distortion: float = 32.0  # of the colours: 0 is S-COCO, 32 is PDS-COCO
    clip: bool = True  # keep distorted colours within 0..255, as files do; the published recipes do not
    porosity: Share = 0.0  # of a patch that blobs of another photo cover
    blobiness: Count = 1  # higher: smaller blobs
    aligned: bool = True  # two folders matched by stem show the same view; false: they are real unlabelled pairs
    frame_gap: int = 0  # above 0, data holds clips, and frames at most this far apart are real unlabelled pairs
    val_pairs: Count = 256  # fixed synthetic pairs in an evaluation
    # Data and training
    data: str = ""  # a folder; empty: built-in data
    val_data: str = ""  # empty: the validation split of data, or a stable tenth of it
    max_samples: int = 0  # train on a stable subset of this size; 0: all
    init_from: str = ""  # start from this checkpoint's weights, with a fresh optimiser
    max_steps: Count = 600  # length of the schedule
    batch_size: Count = 8  # global: split over ranks and micro-steps
    grad_accum: Count = 1  # micro-steps in a step
    lr: float = 3e-3  # peak learning rate
    betas: tuple[Beta, Beta] = (0.9, 0.99)  # of AdamW
    schedule: Literal["cosine", "step"] = "cosine"  # step: x0.1 after each third of the run
    warmup_steps: int = 30  # linear
    weight_decay: float = 0.01  # decoupled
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
    eval_every: int = 2000  # steps; 0: only at the end
    save_every: int = 500  # steps; 0: only with an evaluation or a stop
    keep_every: int = 0  # steps between numbered checkpoints; 0: none
    input: str = ""  # predict: an image, or a folder of them
    output: str = ""  # the folder that predict, or eval, writes to
    target: str = ""  # predict: the image to align the input with, or a folder matched by stem


# These settings may change when a run resumes. Every other one is part of the run's name.
OPERATIONAL = {*data.OPERATIONAL, "target"}

# ---- Method

SUPERVISED = {"l1": F.l1_loss, "mse": F.mse_loss, "smooth_l1": F.smooth_l1_loss}


def build_model(cfg: Config, facts: dict, pretrained: bool) -> nn.Module:
    if cfg.size % 16 or cfg.width < 2:
        raise UserError(f"size must be a multiple of 16 and width at least 2, not {cfg.size} and {cfg.width}")
    weights = cfg.weights if pretrained else ""
    content = models.ContentNet(cfg.learn_mask) if cfg.model == "zhang" or cfg.loss == "triplet" else None
    if cfg.model in ("detone", "zhang"):
        model: nn.Module = models.CornerRegressor(cfg.depth, weights, content if cfg.model == "zhang" else None)
    else:
        model = models.Matcher(cfg.width) if cfg.model == "matcher" else models.FieldRegressor(cfg.depth, weights)
    if content:
        model.content = content  # the triplet loss trains it, whether or not the estimator reads it
    return model


def has_real_pairs(cfg: Config) -> bool:
    return cfg.frame_gap > 0 or not cfg.aligned


def load_data(cfg: Config) -> tuple[Any, list, dict]:
    """The training set, the validation items, and facts about the data that the model needs."""
    find = data.find_clip_pairs if cfg.frame_gap else data.find_pairs
    pairs, val = data.load_splits(find, cfg)
    if cfg.mode == "train":
        if has_real_pairs(cfg) and cfg.loss in SUPERVISED:
            raise UserError(f"real pairs have no labels for loss={cfg.loss}; use --loss=bihome")
        if pairs[0].second:
            say(f"pairing two folders by stem, with --aligned={cfg.aligned}")
        elif not cfg.aligned and not cfg.frame_gap:
            raise UserError(f"{cfg.data}: --aligned=false needs two subfolders with the same stems")
    if not val[0].matrix:  # real pairs have no truth, so they are scored on warps of their first image
        val = [val[i % len(val)] for i in range(cfg.val_pairs)]
        val = [pair._replace(second=None) if has_real_pairs(cfg) else pair for pair in val]
        val = [pair._replace(name=f"{i}_{pair.name}") for i, pair in enumerate(val)]
    return pairs, val, {}


def draw_distortion(rng: np.random.Generator, strength: float) -> np.ndarray:
    """Brightness, contrast, saturation, hue in sixths of a turn, and the channel order. Each is on half the time."""
    changes = rng.uniform(-strength, strength, 4) * (rng.random(4) < 0.5) / [255, 64, 64, 120]
    order = rng.permutation(3) if strength and rng.random() < 0.5 else np.arange(3)
    return np.concatenate([changes, order]).astype(np.float32)


def draw_pair(pair: data.Pair, cfg: Config, rng: np.random.Generator, real: bool) -> dict[str, Any]:
    """Two windows of side size + 2 rho, and the random numbers from which `synthesize` makes patches of them."""
    side, frames = cfg.size + 2 * cfg.rho, np.zeros(2, int)
    height, width = max(side, cfg.size * 15 // 8), max(side, cfg.size * 5 // 2)  # 240x320 for a patch of 128
    if isinstance(pair.first, data.Clip):
        length = len(pair.first.frames)
        first, gap = int(rng.integers(length - 1)), int(rng.integers(1, cfg.frame_gap + 1))
        frames = np.minimum([first, first + gap * real], length - 1)
    photos = [data.read_covering(s, f, height, width) for s, f in zip((pair.first, pair.second or pair.first), frames)]
    top, left = rng.integers(height - side + 1), rng.integers(width - side + 1)
    windows = np.stack([photo[top : top + side, left : left + side] for photo in photos])
    return {
        "windows": windows[::-1].copy() if rng.random() < 0.5 else windows,
        "offsets": rng.uniform(-cfg.rho, cfg.rho, (4, 2)) * (not real),
        "distortions": np.stack([draw_distortion(rng, cfg.distortion) for _ in range(2)]),
    }


def make_sample(train_set: Any, cfg: Config, step: int, position: int, rng: np.random.Generator) -> dict[str, Any]:
    pair, other = (train_set[i] for i in rng.integers(len(train_set), size=2))
    sample = draw_pair(pair, cfg, rng, has_real_pairs(cfg))
    if rng.random() < 0.5:
        sample["windows"] = np.ascontiguousarray(sample["windows"][:, :, ::-1])
    if cfg.porosity:
        cells = 12 * cfg.blobiness
        noise = data.resize(rng.random((cells, cells), np.float32), cfg.size, cfg.size)
        sample["blobs"] = noise[None] < np.quantile(noise, cfg.porosity)
        sample["occluder"] = draw_pair(other, cfg, rng, False)["windows"][0, : cfg.size, : cfg.size]
    return sample


def distort(image: Tensor, distortion: Tensor, clip: bool) -> Tensor:
    brightness, contrast, saturation, hue = distortion.T[:4, :, None, None, None]
    image = (image + brightness) * (1 + contrast)
    high, (red, green, blue) = image.amax(1, keepdim=True), image.split(1, 1)
    chroma = high - image.amin(1, keepdim=True) + 1e-8
    angle = torch.where(green == high, blue - red + 2 * chroma, red - green + 4 * chroma)
    angle = torch.where(red == high, green - blue, angle)
    phase = (angle / chroma + hue + 5 - 2 * distortion[:, 4:, None, None]) % 6  # HSV to RGB, in the new channel order
    image = high - (1 + saturation) * chroma * torch.minimum(phase, 4 - phase).clamp(0, 1)
    return (image.clamp(0, 1) * 255).round() / 255 if clip else image


def synthesize(batch: dict[str, Tensor], cfg: Config) -> tuple[Tensor, Tensor, Tensor]:
    """The fixed patch, the whole window around the moving patch, and the true H between the patches."""
    window, other = models.to_float(batch["windows"]).unbind(1)
    corners = models.corners_of(window[..., : cfg.size, : cfg.size])
    H = models.fit_homography(corners, corners + batch["offsets"], cfg.size)
    fixed = distort(warp_window(other, H, cfg), batch["distortions"][:, 0], cfg.clip)
    if "blobs" in batch:
        fixed = torch.where(batch["blobs"], models.to_float(batch["occluder"]), fixed)
    return fixed, distort(window, batch["distortions"][:, 1], cfg.clip), H


def warp_window(window: Tensor, H: Tensor, cfg: Config) -> Tensor:
    into_window = models.constant([[1, 0, cfg.rho], [0, 1, cfg.rho], [0, 0, 1]], H)
    return models.warp(window, into_window @ H, (cfg.size, cfg.size), "border")


def middle(window: Tensor, cfg: Config) -> Tensor:
    return window[..., cfg.rho : cfg.rho + cfg.size, cfg.rho : cfg.rho + cfg.size]


def match_loss(found: models.Matches, H: Tensor) -> Tensor:
    """Teach each cell where H sends it: cross-entropy on the correlation, and a Laplace likelihood of the offset."""
    truth = (models.project(torch.linalg.inv_ex(found.start)[0] @ H, found.cells) - found.cells).float().nan_to_num()
    radius, reached = models.Matcher.RADII[found.stride], models.project(H, found.cells)
    visible = ((reached > 0) & (reached < found.cells.max())).all(2)
    shifts = torch.arange(-radius, radius + 1, device=H.device)
    along_x, along_y = (1 - (truth[..., None] / found.stride - shifts).abs()).relu().unbind(2)  # bilinear weights
    entropy = -((along_y[..., None] * along_x[:, :, None]).flatten(2) * found.logits.log_softmax(2)).sum(2)
    miss = (found.offsets - truth).abs().sum(2).clamp(max=64)
    return (entropy * visible + miss * (-found.log_scales).exp() / 2 + found.log_scales).mean()


def anchored_loss(warped: Tensor, target: Tensor, before: Tensor, weight: Tensor, margin: float | None) -> Tensor:
    """Triplet, iHomE and biHomE: warping must bring the features nearer to the target than they were before."""
    gain = ((warped - target).abs() - (before - target).abs()).sum(1, keepdim=True)
    gain = gain if margin is None else (gain + margin).relu()
    return ((weight * gain).sum((1, 2, 3)) / weight.sum((1, 2, 3)).clamp(min=1)).mean()


def inconsistency(both_ways: Tensor) -> Tensor:
    there, back = (both_ways / both_ways[:, 2:, 2:]).chunk(2)
    return (there @ back - torch.eye(3, device=there.device)).square().sum((1, 2)).mean()


def average(losses: Any) -> Tensor:
    return torch.stack(list(losses)).mean()


class Objective(nn.Module):
    """A batch to its named loss terms. Every pass of a step is inside this one forward, as DDP needs."""

    def __init__(self, model: nn.Module, cfg: Config) -> None:
        super().__init__()
        self.model, self.cfg = model, cfg
        if cfg.loss in ("perceptual", "cosine", "ihome", "bihome"):
            self.loss_net = models.ResNet(cfg.depth, stages=1, weights=cfg.weights).requires_grad_(False).eval()

    def features(self, grey: Tensor) -> Tensor:
        if self.cfg.loss == "triplet":
            maps = self.model.get_submodule("content.features")(grey)
        else:
            maps = self.loss_net.eval()(grey.expand(-1, 3, -1, -1))  # frozen, BatchNorm statistics included
        # Raw features are all near those of a blur, so zooming in would lower the loss without aligning anything.
        return F.instance_norm(maps.float(), eps=0.01) if self.cfg.normalize else maps.float()

    def without_labels(self, fixed: Tensor, window: Tensor) -> dict[str, Tensor]:
        cfg, moving, two_way = self.cfg, middle(window, self.cfg), self.cfg.loss in ("triplet", "bihome")
        if two_way:
            fixed, moving = torch.cat([fixed, moving]), torch.cat([moving, fixed])
        estimates, size = self.model(fixed, moving), fixed.shape[2:]
        fixed, moving, window = (models.standard_grey(image) for image in (fixed, moving, window))
        if cfg.normalize:
            fixed, moving, window = (F.instance_norm(grey, eps=0.01) for grey in (fixed, moving, window))
        if cfg.loss == "photometric":
            return {cfg.loss: average(F.l1_loss(warp_window(window, e.H, cfg), fixed) for e in estimates)}
        target, warps = self.features(fixed), [self.features(models.warp(moving, e.H, size)) for e in estimates]
        if cfg.loss == "perceptual":
            return {cfg.loss: average(F.l1_loss(warped, target) for warped in warps)}
        if cfg.loss == "cosine":
            return {cfg.loss: 1 - average(F.cosine_similarity(warped, target).mean() for warped in warps)}

        content: Any = getattr(self.model, "content", None)
        fixed_mask, moving_mask = (content.mask(x) if content else torch.ones_like(x) for x in (fixed, moving))
        pool = functools.partial(F.adaptive_avg_pool2d, output_size=(target.shape[2], target.shape[3]))
        weights = [pool(fixed_mask) * pool(models.warp(moving_mask, e.H, size)) for e in estimates]
        before = target.roll(len(target) // 2, 0) if two_way else self.features(moving)
        margin = None if cfg.loss == "bihome" else cfg.margin
        loss = average(anchored_loss(warped, target, before, weight, margin) for warped, weight in zip(warps, weights))
        if not two_way:
            return {cfg.loss: loss}
        return {cfg.loss: 2 * loss, "consistency": cfg.mu * average(inconsistency(e.H) for e in estimates)}

    def forward(self, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        fixed, window, H = synthesize(batch, self.cfg)
        if self.cfg.loss in SUPERVISED:
            estimates = self.model(fixed, middle(window, self.cfg))
            errors = [SUPERVISED[self.cfg.loss](e.moved.double(), models.project(H, e.points)) for e in estimates]
            terms: dict[str, Tensor] = {self.cfg.loss: average(errors)}
            if self.cfg.model == "matcher":
                terms["match"] = self.cfg.match_weight * average(match_loss(e.matches, H) for e in estimates)
        else:
            terms = self.without_labels(fixed, window)
        return {"loss": torch.stack(list(terms.values())).sum(), **terms}


def build_optimizer(model: nn.Module, cfg: Config) -> torch.optim.Optimizer:
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return torch.optim.AdamW(trainable, cfg.lr, cfg.betas, weight_decay=cfg.weight_decay, fused=True)


def schedule(step: int, cfg: Config, history: list[dict]) -> dict[str, Any]:
    """The optimiser's settings at a step. `history` holds the evaluations so far."""
    if cfg.schedule == "step":
        decay = 0.1 ** (3 * step // cfg.max_steps)
    else:
        decay = (1 + math.cos(math.pi * step / cfg.max_steps)) / 2
    return {"lr": cfg.lr * decay * min((step + 1) / (cfg.warmup_steps + 1), 1)}


# ---- Evaluate


def pictures_of(first: np.ndarray, second: np.ndarray, H: Tensor) -> tuple[np.ndarray, np.ndarray]:
    """`first` warped onto `second`, and an overlay: grey where they agree, magenta and green where they do not."""
    image, back, warped = models.to_tensor(first, H.device), torch.linalg.inv_ex(H)[0], np.empty_like(second)
    for top in range(0, len(second), 256):  # in strips, to spare memory
        shift = models.constant([[1, 0, 0], [0, 1, top], [0, 0, 1]], H)
        warped[top : top + 256] = models.to_image(models.warp(image, back @ shift, warped[top : top + 256].shape[:2]))
    return warped, np.dstack([warped[..., 1], second[..., 1], warped[..., 1]])


def score(model: nn.Module, pair: Any, index: int, cfg: Config, device: torch.device) -> tuple[dict, list]:
    """The scores of one validation item, and its row of the preview."""
    if pair.matrix:
        first, second = data.read_image(pair.first), data.read_image(pair.second)
        truth = torch.tensor(data.read_matrix(pair.matrix), device=device)[None]
        H, _ = align(model, first, second, cfg, device)
        corners = models.corners_of(torch.empty(1, 0, len(first) - 1, first.shape[1] - 1, device=device))
    else:
        sample = draw_pair(pair, cfg, np.random.default_rng(index), real=False)  # the same pairs in every run
        fixed, window, truth = synthesize({k: torch.tensor(v[None], device=device) for k, v in sample.items()}, cfg)
        first, second = models.to_image(fixed), models.to_image(middle(window, cfg))
        H, corners = model(fixed, middle(window, cfg))[-1].H, models.corners_of(fixed)
    misses = torch.cat([models.project(H, corners), corners]) - models.project(truth, corners)
    mace, baseline = misses.norm(dim=2).mean(1).nan_to_num(1e6, 1e6).tolist()
    warped, overlay = pictures_of(first, second, H)
    if cfg.mode == "eval" and cfg.output:
        data.write_image(Path(cfg.output, f"{pair.name}_overlay.png"), overlay)
    row = {"mace": mace, "baseline_mace": baseline, "val_loss": misses[0].abs().mean().nan_to_num(1e6, 1e6).item()}
    return row, [first, second, warped, overlay, pictures_of(first, second, truth)[1]]


def summarize(rows: list[dict], facts: dict) -> dict[str, float]:
    medians = {f"{key}_median": float(np.median([row[key] for row in rows])) for key in ("mace", "baseline_mace")}
    return {key: float(np.mean([row[key] for row in rows])) for key in rows[0]} | medians


# ---- Predict

HOPELESS, OK = 0.15, 0.3  # of the confidence; below the first, the identity is returned


def align(
    model: nn.Module, first: np.ndarray, second: np.ndarray, cfg: Config, device: torch.device
) -> tuple[Tensor, float]:
    """H [1, 3, 3] from the pixels of `first` to those of `second`, at their own sizes, and a confidence in 0..1."""
    size, pyramids = (cfg.size, cfg.size), (models.Pyramid(first, device), models.Pyramid(second, device))
    views = [models.stretch(size, pyramid.size, device) for pyramid in pyramids]
    fixed, moving = (pyramid.look(view, size) for pyramid, view in zip(pyramids, views))
    if min(view.std((2, 3)).max().item() for view in (fixed, moving)) < 0.5 / 255:  # blank
        H, confidence = views[0], 0.0
    elif isinstance(model, models.Matcher):
        H, confidence = models.match_photos(model, *pyramids, cfg.size)
    else:  # a regressor sees one view of each, and is judged by how well their details then agree
        H = model(fixed, moving)[-1].H
        greys = models.standard_grey(torch.cat([fixed, models.warp(moving, H, size, "border")]))
        details = (greys - F.avg_pool2d(greys, 15, 1, 7, count_include_pad=False)).flatten(1)
        H, confidence = views[1] @ H @ views[0].inverse(), F.cosine_similarity(details[0], details[1], dim=0).item()
    depths = (F.pad(models.corners_of(fixed), (0, 1), value=1) @ (H @ views[0]).mT)[..., 2]
    H, in_front = H / H[0, 2, 2], (depths * depths[0, 0] > 0).all()  # else the horizon would cross the image
    if confidence >= HOPELESS and H.isfinite().all() and in_front and H.det() != 0:
        return H, confidence
    identity = torch.eye(3, dtype=torch.float64, device=device)[None]
    return identity, min(confidence, HOPELESS) if confidence > 0 else 0.0


def predict(model: nn.Module, cfg: Config, facts: dict, device: torch.device) -> None:
    inputs, out = data.list_inputs(cfg.input, "input"), Path(cfg.output)
    targets = data.match_inputs(inputs, cfg.target, "target")
    pictures = [out / f"{stem}_{kind}.png" for stem in inputs for kind in ("warped", "overlay")]
    data.protect([*inputs.values(), *targets.values()], pictures)
    for stem, path in tqdm(inputs.items(), unit="pair", disable=None):
        first, second = data.read_image(path), data.read_image(targets[stem])
        H, confidence = align(model, first, second, cfg, device)
        data.write_json(out / f"{stem}.json", {"H": H[0].tolist(), "confidence": confidence, "ok": confidence >= OK})
        for kind, picture in zip(("warped", "overlay"), pictures_of(first, second, H)):
            data.write_image(out / f"{stem}_{kind}.png", picture)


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
