"""Homography estimation: align two photographs, trained with or without labels.

The paper is Koguciuk et al., "biHomE" (CVPRW 2021): a ResNet that learns with no labels, by a perceptual loss.

    python train_homography.py config/homography_pdscoco.py config/homography_bihome.py --data=coco

Ours is a matcher of learned features, taught by synthetic warps, with a search around it for whole photos.

    python train_homography.py                                          # built-in scenes
    torchrun --nproc_per_node=4 train_homography.py config/homography_cpu.py --data=photos
    python train_homography.py --mode=predict --ckpt=pretrained --input=a.jpg --target=b.jpg --output=result --canvas

A step cuts a "fixed" and a "moving" patch from a photo, estimates the H for which fixed(x) = moving(H x), and scores it
in `Objective`. Any estimator takes any loss. Data layouts and outputs: docs/homography.md.
"""

import contextlib
import datetime
import functools
import io
import math
import os
import sys
import time
from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Literal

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
from data import save_scores

TASK = "homography"
BEST_METRIC = "mace"  # chooses best.pt
HIGHER_IS_BETTER = False
Estimator = Literal["turning_matcher", "detone", "zeng", "zhang"]
Loss = Literal["l1", "mse", "smooth_l1", "photometric", "perceptual", "cosine", "triplet", "ihome", "bihome"]


@dataclass
class Config:
    # Which method
    model: Estimator = "turning_matcher"  # ours; detone, zeng and zhang are the published estimators
    loss: Loss = "l1"  # l1, mse, smooth_l1 read labels; photometric, perceptual, cosine, triplet, ihome, bihome do not
    # The paper
    depth: Literal[18, 34] = 18  # of the ResNet in the published estimators and in the loss network
    weights: str = "timm/resnet18.a1_in1k"  # of that ResNet: a hub name or a .safetensors file; empty: random
    margin: Amount = 1.0  # of the triplet and ihome losses
    mu: Amount = 0.01  # weight of the two directions' disagreement, in the triplet and bihome losses
    size: Count = 128  # of a patch; a multiple of 16
    rho: Whole = 32  # largest offset of a corner, in pixels
    distortion: Amount = 32.0  # of the colours: 0 is S-COCO, 32 is PDS-COCO
    porosity: Share = 0.0  # of a patch that blobs of another photo cover
    blobiness: Count = 1  # higher: smaller blobs
    # Ours
    width: Count = 32  # of the matcher; a multiple of 4
    match_weight: Amount = 100.0  # with labels, of the matcher's loss on each cell of its feature maps
    # These two are fractions of the training pairs. none: 0.5 and 0.6 for the matcher with labels, and otherwise 0
    hard: Share | None = None  # also turned, zoomed, tilted, blurred and partly hidden, as photos are
    repaint: Share | None = None  # one patch gets another look, as of a map, a radar or the night
    normalize: bool = True  # label-free losses standardise each patch; false: each batch, in BatchNorm, as published
    clip: bool = True  # keep distorted colours within 0..255, as files do; the published recipes do not
    # Data and training
    data: str = ""  # a folder; empty: built-in data
    val_data: str = ""  # empty: the validation split of data, or a stable tenth of it
    aligned: bool = True  # two folders matched by stem show the same view; false: they are real unlabelled pairs
    frame_gap: Whole = 0  # above 0, data holds clips, and frames at most this far apart are real unlabelled pairs
    val_pairs: Count = 256  # fixed synthetic pairs in an evaluation
    max_samples: Whole = 0  # train on a stable subset of this size; 0: all
    init_from: str = ""  # start from this checkpoint's weights, with a fresh optimiser
    max_steps: Count = 500  # length of the schedule
    batch_size: Count = 8  # global: split over ranks and micro-steps
    grad_accum: Count = 1  # micro-steps in a step
    lr: Amount = 5e-3  # peak learning rate
    betas: tuple[Beta, Beta] = (0.9, 0.99)  # of AdamW
    schedule: Literal["cosine", "step"] = "cosine"  # step: x0.1 after each third of the run
    warmup_steps: Whole = 30  # linear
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
    log_every: Whole = 50  # steps; 0: only at the end
    eval_every: Whole = 2000  # steps; 0: only at the end
    save_every: Whole = 500  # steps; 0: only with an evaluation or a stop
    keep_every: Whole = 0  # steps between numbered checkpoints; 0: none
    input: str = ""  # predict: an image, a video, or a folder of them
    output: str = ""  # the folder that predict, or eval, writes to
    target: str = ""  # predict: the image to align the input with, or a folder matched by stem
    canvas: bool = False  # predict: also draw both photos on one canvas; with no target, join a folder in a mosaic
    quick: bool = False  # predict: search only for shifts and turns, as a mosaic does; a refusal then comes sooner

    def __post_init__(self) -> None:
        is_ours = self.model == "turning_matcher" and self.loss in SUPERVISED  # such pairs are too hard for the others
        if self.hard is None:
            self.hard = 0.5 if is_ours else 0.0
        if self.repaint is None:
            self.repaint = 0.6 if is_ours else 0.0


# These settings may change when a run resumes. Every other one is part of the run's name.
OPERATIONAL = {*data.OPERATIONAL, "target", "canvas", "quick"}
MODEL_SETTINGS = ("model", "width", "depth")  # --init_from brings these along
FIXED_FACTS: tuple[str, ...] = ()  # facts about the data that may not change when a run resumes

# ---- What both methods share

SUPERVISED = {"l1": F.l1_loss, "mse": F.mse_loss, "smooth_l1": F.smooth_l1_loss}
ON_RESNET_FEATURES = ("perceptual", "cosine", "ihome", "bihome")
TWO_WAY = ("triplet", "bihome")  # these estimate H in both directions


def build_model(cfg: Config, facts: dict, pretrained: bool) -> nn.Module:
    if cfg.size % 16:
        raise UserError(f"size must be a multiple of 16, not {cfg.size}")
    weights = cfg.weights if pretrained else ""
    content = models.content_net() if cfg.model == "zhang" or cfg.loss == "triplet" else None
    model: nn.Module
    if cfg.model == "turning_matcher":
        model = models.Matcher(cfg.width)
    elif cfg.model == "zeng":
        model = models.FieldRegressor(cfg.depth, weights)
    else:
        model = models.CornerRegressor(cfg.depth, weights, content)
    if content is not None:
        model.content = content  # the triplet loss trains it, though only a CornerRegressor reads it
    return model


def has_real_pairs(cfg: Config) -> bool:
    return cfg.frame_gap > 0 or not cfg.aligned


def load_data(cfg: Config, known: dict) -> tuple[list[data.Pair], list[data.Pair], dict]:
    """The training set, the validation items, and facts about the data that the model needs."""
    find = data.find_clip_pairs if cfg.frame_gap else data.find_pairs
    pairs, held_out = data.load_splits(find, cfg)
    if cfg.mode == "train":
        if has_real_pairs(cfg) and cfg.loss in SUPERVISED:
            raise UserError(f"real pairs have no labels for loss={cfg.loss}; use --loss=bihome")
        if pairs[0].second:
            data.say(f"pairing two folders by stem, with --aligned={cfg.aligned}")
        elif not cfg.aligned and not cfg.frame_gap:
            raise UserError(f"{cfg.data}: --aligned=false needs two subfolders with the same stems")
    if held_out[0].matrix:
        return pairs, held_out, {}
    val = []
    for i in range(cfg.val_pairs):
        pair = held_out[i % len(held_out)]
        if has_real_pairs(cfg):  # they have no truth, so they are scored on warps of their first image
            pair = pair._replace(second=None)
        val.append(pair._replace(name=f"{i}_{pair.name}", seed=i))
    return pairs, val, {}


def draw_pair(pair: data.Pair, cfg: Config, rng: np.random.Generator, real: bool) -> dict[str, np.ndarray]:
    """Two windows, and the random numbers from which `synthesize` makes patches of them. A real pair is not warped.

    A window is a patch with a margin of rho pixels, which the warp draws on.
    """
    windows = data.draw_windows(pair, cfg.size, cfg.rho, cfg.frame_gap, real, rng)
    offsets = rng.uniform(-cfg.rho, cfg.rho, (4, 2))  # of the corners, in pixels
    distortions = np.stack([data.draw_distortion(rng, cfg.distortion) for _ in windows])
    return {"windows": windows, "offsets": np.zeros((4, 2)) if real else offsets, "distortions": distortions}


def make_sample(
    train_set: list[data.Pair], cfg: Config, step: int, position: int, rng: np.random.Generator
) -> dict[str, np.ndarray]:
    chosen, other = rng.integers(len(train_set), size=2)
    sample = draw_pair(train_set[chosen], cfg, rng, has_real_pairs(cfg))
    if rng.random() < 0.5:  # mirror
        sample["windows"] = np.ascontiguousarray(sample["windows"][:, :, ::-1])
    is_repainted = cfg.repaint and rng.random() < cfg.repaint
    if is_repainted:
        which = rng.integers(2)
        sample["windows"][which] = data.repaint(sample["windows"][which], rng)
    if not cfg.porosity and not cfg.hard:
        return sample

    blobs = np.zeros((1, cfg.size, cfg.size), bool)  # where another photo hides the fixed patch
    if cfg.porosity:
        blobs = data.draw_blobs(rng, cfg.size, 12 * cfg.blobiness, cfg.porosity)
    if cfg.hard and rng.random() < cfg.hard:
        quarter_turns = int(rng.integers(4))
        windows = np.rot90(sample["windows"], quarter_turns, (1, 2))
        sample["windows"] = np.stack([data.degrade(window, rng) for window in windows])
        sample["offsets"] = sample["offsets"] / 2 + data.draw_viewpoint(rng, cfg.size)
        if rng.random() < 0.4:
            blobs |= data.draw_blobs(rng, cfg.size, 3, rng.uniform(0.1, 0.6))
    if is_repainted:  # with the largest warps too, most such pairs would teach nothing
        sample["offsets"] *= rng.uniform(0.2, 1)
    sample["blobs"] = blobs
    sample["occluder"] = np.zeros((cfg.size, cfg.size, 3), np.uint8)
    if blobs.any():
        windows = draw_pair(train_set[other], cfg, rng, real=False)["windows"]
        sample["occluder"] = windows[0, : cfg.size, : cfg.size]
    return sample


def synthesize(batch: dict[str, Tensor], cfg: Config) -> tuple[Tensor, Tensor, Tensor]:
    """The fixed patch, the whole window around the moving patch, and the true H between the patches."""
    window, other = models.to_float(batch["windows"]).unbind(1)
    corners = models.corners_of(middle(window, cfg.rho))
    H = models.fit_homography(corners, corners + batch["offsets"], cfg.size)
    fixed = warp_window(other, H, cfg.rho)
    fixed = models.distort(fixed, batch["distortions"][:, 0], cfg.clip)
    if "blobs" in batch:
        fixed = torch.where(batch["blobs"], models.to_float(batch["occluder"]), fixed)
    window = models.distort(window, batch["distortions"][:, 1], cfg.clip)
    return fixed, window, H


def warp_window(window: Tensor, H: Tensor, rho: int) -> Tensor:
    """The middle patch warped by H, with the window around it in place of an empty border."""
    into_window = models.constant(models.zoom_and_shift(1, rho, rho), H)
    return models.warp(window, into_window @ H, middle(window, rho).shape[2:], "border")


def middle(window: Tensor, rho: int) -> Tensor:
    end = window.shape[3] - rho
    return window[..., rho:end, rho:end]


def mace(corners: Tensor, truth: Tensor) -> Tensor:
    """The mean distance in pixels of corners [B, 4, 2] from their true places. One at infinity counts as a million."""
    return (corners - truth).norm(dim=2).nan_to_num(1e6, 1e6).mean()


def average(losses: Iterable[Tensor]) -> Tensor:
    return torch.stack(list(losses)).mean()


# ---- The paper: biHomE, and the losses that it is compared with


class Objective(nn.Module):
    """A batch to its named loss terms. Every pass of a step is inside this one forward, as DDP needs."""

    def __init__(self, model: nn.Module, cfg: Config) -> None:
        super().__init__()
        self.model = model
        self.cfg = cfg
        if cfg.loss in ON_RESNET_FEATURES:
            self.loss_net = models.ResNetStages(cfg.depth, inputs=3, stages=1, weights=cfg.weights)
            self.loss_net.requires_grad_(False)

    def forward(self, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        cfg = self.cfg
        fixed, window, H = synthesize(batch, cfg)
        moving = middle(window, cfg.rho)
        if cfg.loss in TWO_WAY:
            fixed, moving = torch.cat([fixed, moving]), torch.cat([moving, fixed])  # [2B, 3, size, size]
        estimates = self.model(fixed, moving)  # one for each round of the matcher; a regressor gives one
        if cfg.loss in SUPERVISED:
            terms = self.with_labels(estimates, H, batch.get("blobs"))
        else:
            terms = self.without_labels([estimate.H for estimate in estimates], fixed, moving, window)
        terms = {"loss": torch.stack(list(terms.values())).sum(), **terms}  # each term is also logged
        if not has_real_pairs(cfg):  # for the log: a label-free loss says little by itself
            answer = estimates[-1].H.detach()[: len(H)]  # the first direction
            corners = models.corners_of(fixed[:1])
            terms["mace"] = mace(models.project(answer, corners), models.project(H, corners))
        return terms

    def without_labels(self, matrices: list[Tensor], fixed: Tensor, moving: Tensor, window: Tensor) -> dict:
        """Each estimate of H must make the moving patch look like the fixed one."""
        cfg = self.cfg
        fixed = self.grey(fixed)  # [B, 1, size, size]
        if cfg.loss == "photometric":
            window = self.grey(window)
            warps = [warp_window(window, H, cfg.rho) for H in matrices]
            return {cfg.loss: average(F.l1_loss(warped, fixed) for warped in warps)}

        moving = self.grey(moving)
        target = self.features(fixed)  # [B, C, h, w]
        warps = [self.features(models.warp(moving, H, fixed.shape[2:])) for H in matrices]
        if cfg.loss == "perceptual":
            return {cfg.loss: average(F.l1_loss(warped, target) for warped in warps)}
        if cfg.loss == "cosine":
            return {cfg.loss: 1 - average(F.cosine_similarity(warped, target).mean() for warped in warps)}

        # biHomE: the warp must bring the features nearer than they were. iHomE and Zhang's triplet loss add a hinge.
        if cfg.loss in TWO_WAY:
            before = target.roll(len(target) // 2, 0)  # each moving patch is the other direction's fixed one
        else:
            before = self.features(moving)
        losses = []
        for H, warped in zip(matrices, warps):
            change = (warped - target).abs() - (before - target).abs()
            change = change.sum(1, keepdim=True)  # [B, 1, h, w]
            if cfg.loss != "bihome":
                change = (change + cfg.margin).relu()
            reached = models.warp(torch.ones_like(moving), H, fixed.shape[2:])
            overlap = F.adaptive_avg_pool2d(reached, target.shape[2])  # [B, 1, h, w]: where both patches are seen
            area = overlap.sum((1, 2, 3)).clamp(min=1)
            per_pair = (overlap * change).sum((1, 2, 3)) / area
            losses.append(per_pair.mean())
        if cfg.loss == "ihome":
            return {cfg.loss: average(losses)}
        disagreement = average(inconsistency(H) for H in matrices)
        return {cfg.loss: 2 * average(losses), "consistency": cfg.mu * disagreement}  # the papers add both directions

    def grey(self, image: Tensor) -> Tensor:
        grey = models.standard_grey(image)
        return F.instance_norm(grey, eps=0.01) if self.cfg.normalize else grey

    def features(self, grey: Tensor) -> Tensor:
        """What the label-free losses compare: Zhang's learned feature image, or a frozen ResNet's first stage."""
        # Standardised neither by patch nor by batch, all features lie near a blur's, and zooming in lowers the loss.
        if self.cfg.loss == "triplet":
            maps = self.model.get_submodule("content")(grey)
        else:
            self.loss_net.train(not self.cfg.normalize)  # its weights are frozen either way
            maps = self.loss_net(grey.expand(-1, 3, -1, -1))
        return F.instance_norm(maps.float(), eps=0.01) if self.cfg.normalize else maps.float()

    def with_labels(self, estimates: list[models.Estimate], H: Tensor, hidden: Tensor | None) -> dict[str, Tensor]:
        cfg = self.cfg
        distance = SUPERVISED[cfg.loss]  # of the corners, or for zeng of every pixel
        errors = [distance(estimate.moved.double(), models.project(H, estimate.points)) for estimate in estimates]
        terms: dict[str, Tensor] = {cfg.loss: average(errors)}
        if rounds := [estimate.matches for estimate in estimates if estimate.matches]:  # only the matcher has these
            terms["match"] = cfg.match_weight * average(match_loss(found, H, hidden) for found in rounds)
            terms["search"] = cfg.match_weight * search_loss(rounds[0], H, hidden)
        return terms


def inconsistency(both_ways: Tensor) -> Tensor:
    """How far there and back is from the identity. both_ways [2B, 3, 3] holds one direction and then the other."""
    there, back = (both_ways / both_ways[:, 2:, 2:]).chunk(2)
    identity = torch.eye(3, device=there.device)
    return (there @ back - identity).square().sum((1, 2)).mean()


# ---- Ours: with labels, each cell of the matcher is also taught its own match


def visible_cells(found: models.Matches, H: Tensor, hidden: Tensor | None) -> Tensor:
    """[B, N]: the cells that lie in both patches. `hidden` [B, 1, size, size] marks what covers the fixed one."""
    reached = models.project(H, found.cells)
    visible = ((reached > 0) & (reached < found.cells.max())).all(2)
    if hidden is None:
        return visible
    middle_pixels = slice(found.stride // 2, None, found.stride)
    return visible & ~hidden[:, 0, middle_pixels, middle_pixels].flatten(1)


def spread(points: Tensor, centres: Tensor, stride: int) -> Tensor:
    """[B, N, K * K]: points [B, N, 2] shared out bilinearly among a grid's cells, with `centres` [K] on both axes."""
    distances = (points[..., None] - centres).abs() / stride  # [B, N, 2, K], in cells
    along_x, along_y = (1 - distances).relu().unbind(2)
    return (along_y[..., None] * along_x[:, :, None]).flatten(2)


def search_loss(found: models.Matches, H: Tensor, hidden: Tensor | None) -> Tensor:
    """Teach each cell of the first round to pick its match among all cells of the other patch, and to be picked."""
    fixed, moving = (features.flatten(2) for features in found.features)  # [B, C, N]
    logits = models.Matcher.SHARPNESS * (fixed.mT @ moving).float()  # [B, N, N]
    reached = models.project(H, found.cells).float().nan_to_num()
    centres = found.cells[0, : found.features[0].shape[3], 0]  # along a row, and so along a column
    wanted = spread(reached, centres, found.stride)  # [B, N, N]
    log_chances = logits.log_softmax(1) + logits.log_softmax(2)  # the dual softmax
    entropy = -(wanted * log_chances).sum(2) / 2
    return (entropy * visible_cells(found, H, hidden)).mean()


def match_loss(found: models.Matches, H: Tensor, hidden: Tensor | None) -> Tensor:
    """Teach each cell where H sends it: cross-entropy on the correlation, and a Laplace likelihood of the offset."""
    remaining = models.invert(found.start) @ H  # what this round has left to find
    truth = (models.project(remaining, found.cells) - found.cells).float().nan_to_num()  # [B, N, 2] pixels
    radius = models.Matcher.RADII[found.stride]
    shifts = found.stride * torch.arange(-radius, radius + 1, device=H.device)  # pixels
    wanted = spread(truth, shifts, found.stride)  # [B, N, window * window]
    entropy = -(wanted * found.logits.log_softmax(2)).sum(2) * visible_cells(found, H, hidden)
    miss = (found.offsets - truth).abs().sum(2).clamp(max=64)  # pixels
    return (entropy + miss * (-found.log_scales).exp() / 2 + found.log_scales).mean()


# ---- The optimiser of both


def build_optimizer(model: nn.Module, cfg: Config) -> torch.optim.Optimizer:
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    if cfg.model == "turning_matcher":
        filters = [parameter for parameter in trainable if parameter.ndim == 4]
        others = [parameter for parameter in trainable if parameter.ndim != 4]
        groups: list[dict] = [{"params": others}, {"params": filters, "muon": True, "like_adamw": True}]
        return models.Muon(groups, cfg.lr, cfg.betas, weight_decay=cfg.weight_decay)
    return torch.optim.AdamW(trainable, cfg.lr, cfg.betas, weight_decay=cfg.weight_decay, fused=True)


def schedule(step: int, cfg: Config, history: list[dict]) -> dict[str, float]:
    """The optimiser's settings at a step. `history` holds the evaluations so far."""
    if cfg.schedule == "step":
        decay = 0.1 ** (3 * step // cfg.max_steps)
    else:
        decay = (1 + math.cos(math.pi * step / cfg.max_steps)) / 2
    warmup = min((step + 1) / (cfg.warmup_steps + 1), 1)
    return {"lr": cfg.lr * decay * warmup}


# ---- Evaluate


def calibrate(model: nn.Module, train_set: Any, cfg: Config, device: torch.device) -> dict:
    """Before each evaluation: facts that are fitted on the training set, such as thresholds. This task has none."""
    return {}


def read_item(pair: data.Pair, cfg: Config, facts: dict) -> tuple:
    """Two whole photos and their true H, or the one sample of a synthetic pair."""
    if pair.matrix:
        return data.read_whole_pair(pair)
    return (draw_pair(pair, cfg, np.random.default_rng(pair.seed), real=False),)  # the same pairs in every run


def score(
    model: nn.Module, pair: data.Pair, index: int, cfg: Config, device: torch.device, loaded: tuple
) -> tuple[dict, dict]:
    """The scores of one validation item, and its pictures for the preview, by title."""
    if pair.matrix:  # whole photos go through the search, as a user's do
        first, second, matrix = loaded
        fixed = models.to_tensor(first, device)
        moving = models.to_tensor(second, device)
        truth = torch.tensor(matrix, device=device)[None]
        H = models.constant(register(model, cfg, first, second).H[None], truth)
        corners = (models.corners_of(fixed) - 1).clamp(min=0)  # HPatches scores the corner pixels
    else:
        (sample,) = loaded
        batch = {key: torch.tensor(sample[key][None], device=device) for key in sample}
        fixed, window, truth = synthesize(batch, cfg)
        moving = middle(window, cfg.rho)
        H = model(fixed, moving)[-1].H
        corners = models.corners_of(fixed)

    wanted = models.project(truth, corners)
    reached = models.project(H, corners)
    row = {"mace": mace(reached, wanted).item(), "baseline_mace": mace(corners, wanted).item()}
    row["val_loss"] = F.l1_loss(reached, wanted).item()

    target = models.to_image(moving)
    inverses = models.invert(torch.cat([H, truth]))
    warps = models.warp(fixed, inverses, target.shape[:2])
    overlay, true_overlay = (data.overlay_of(models.to_image(warped), target) for warped in warps.split(1))
    if cfg.mode == "eval" and cfg.output:
        data.write_image(Path(cfg.output, f"{pair.name}_overlay.png"), overlay)
    return row, {"input": models.to_image(fixed), "target": target, "aligned": overlay, "true alignment": true_overlay}


def summarize(rows: list[dict], facts: dict) -> dict[str, float]:
    metrics = {key: float(np.mean([row[key] for row in rows])) for key in rows[0]}
    for key in ("mace", "baseline_mace"):
        metrics[f"{key}_median"] = float(np.median([row[key] for row in rows]))
    return metrics


# ---- Predict


def register(model: nn.Module, cfg: Config, image: np.ndarray, target: np.ndarray) -> Any:
    """Align two uint8 RGB arrays [height, width, 3], each of any size. Gives the named tuple (H, confidence, ok)."""
    from predict.search import align_photos

    for array in (image, target):
        if array.dtype != np.uint8 or array.ndim != 3 or array.shape[2] != 3:
            raise UserError(f"register needs uint8 arrays [height, width, 3], not {array.dtype} {list(array.shape)}")
    return align_photos(model, image, target, cfg.size, cfg.quick)


def predict(model: nn.Module, cfg: Config, facts: dict, device: torch.device) -> None:
    from predict.homography import align_all

    if cfg.canvas and not cfg.target:
        cfg = replace(cfg, quick=True)  # most pairs of a mosaic share nothing
    align_all(functools.partial(register, model, cfg), cfg.input, cfg.target, cfg.output, cfg.canvas)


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
