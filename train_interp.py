"""Video frame interpolation, with meta-learning that adapts the network to each scene. See docs/interp.md.

The paper is Choi et al., "Scene-Adaptive Video Frame Interpolation via Meta-Learning" (SAVFI, CVPR 2020). A trained
two-frame backbone takes a gradient step on each scene's own frames, and is meta-trained to gain from that step:

    python train_interp.py config/interp_paper_cpu.py --out_dir=plain
    python train_interp.py config/interp_paper_cpu.py config/interp_paper_meta_cpu.py --init_from=plain/last.pt
    torchrun --nproc_per_node=4 train_interp.py config/interp_savfi.py --data=vimeo_septuplet --init_from=voxelflow.pth

Ours, the default, is the backbone `splat`, trained plainly. It computes motion, and learns which motion to believe:

    python train_interp.py                                              # built-in moving layers
    python train_interp.py config/interp_cpu.py --data=clips
    python train_interp.py --mode=predict --input=in.mp4 --output=out.mp4 --fps=60
"""

import contextlib
import datetime
import functools
import io
import math
import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass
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
from data import save_scores

TASK = "interp"
BEST_METRIC = "psnr"  # chooses best.pt
HIGHER_IS_BETTER = True


@dataclass
class Config:
    # Both methods
    model: Literal["splat", "voxelflow", "superslomo", "rrin", "sepconv", "cain"] = "splat"  # ours, or the paper's
    width: Count = 24  # of the U-Net's first level; the published ones have 32
    loss: Literal["log_mse", "l1", "mse", "superslomo"] = "log_mse"  # of both loops; the last is that backbone's own
    size: Count = 128  # of a training crop
    optimizer: Literal["adamw", "muon", "adamax", "sgd"] = "adamw"  # of the outer loop
    # The paper
    inner_steps: Whole = 0  # of adaptation to each scene; 0: plain training and prediction
    inner_lr: Amount = 1e-4  # the adam and adamax rules move every weight by about this much
    inner_rule: Literal["sgd", "adam", "adamax"] = "adam"  # the direction of an inner step
    rates: Literal["fixed", "per_tensor", "meta_sgd"] = "fixed"  # learned per tensor and step, or per weight
    rates_lr: Amount = 0.03  # of the learned rates, relative to inner_lr; of the schedules, it follows only plateau
    second_order: bool = False  # differentiate through the inner gradients
    attenuate: bool = False  # L2F: scale each tensor down by what the scene's gradient says
    multi_step: Whole = 0  # steps over which the loss moves from every inner step to the last one
    support: Literal["direct", "cycle"] = "direct"  # adapt on gaps twice as long, or on interpolated frames
    support_size: Count = 256  # adapt on a central crop of at most this side
    weights: str = "timm/vgg16.tv_in1k"  # VGG-16 for the superslomo loss: a Hugging Face name, or a local file
    # Ours: the backbone splat, and samples that any backbone can train on
    decide_pixels: Whole = 320_000  # splat decides on frames shrunk to this, then only warps and mixes; 0: full size
    find_scrolls: bool = True  # splat also tries one shift of the whole picture, which lines of text need
    find_small: bool = True  # splat also pairs up spots that its flow misses, which a flying ball needs
    deep: bool = True  # splat has four more convolutions at half size, two of which see the warps
    whole_frames: bool = False  # the loader finds splat's motion on whole frames, and stores it; else on crops
    any_t_share: Share = 0.15  # of samples: a gap of 3 or 4 frames with the target anywhere; not for sepconv and cain
    shrink_share: Share = 0.0  # of samples: frames at half their size, so with finer detail and slower motion
    codec_share: Share = 0.0  # of samples: two frames alone, small and through a video codec; needs PyAV
    collage_share: Share = 0.0  # of samples: things moved over a photo, with fixed cameras, text and flat colours
    page_share: Share = 0.0  # of the collages: pages of text that scroll
    cutouts: str = ""  # a folder with images/ and masks/, of things for the collages; empty: only strokes
    # Data and training
    data: str = ""  # a folder or a video; empty: built-in data
    val_data: str = ""  # empty: the validation split of data, or a stable tenth of it
    max_samples: Whole = 0  # train on a stable subset of this size; 0: all
    init_from: str = ""  # start from this checkpoint's weights, with a fresh optimiser
    max_steps: Count = 250  # length of the schedule
    batch_size: Count = 8  # global: split over ranks and micro-steps
    grad_accum: Count = 1  # micro-steps in a step
    lr: Amount = 2e-3  # peak learning rate
    betas: tuple[Beta, Beta] = (0.9, 0.99)  # of the outer optimiser
    schedule: Literal["cosine", "plateau"] = "cosine"  # plateau: x0.2 after six evaluations without a lower loss
    warmup_steps: Whole = 20  # linear
    weight_decay: Amount = 0.0  # decoupled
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
    input: str = ""  # predict: a video, or a folder of frames
    output: str = ""  # the folder that predict, or eval, writes to; predict also takes a video's name
    factor: Count = 2  # predict: frames out for each frame in
    fps: Annotated[float, 0, 50_000] = 0.0  # predict: the frame rate to reach, in place of factor
    input_fps: Annotated[float, 0.01, 50_000] = 24.0  # predict: the frame rate of a folder of frames
    slow_motion: bool = False  # predict: play the new frames at the input's rate, without audio
    pin_captions: bool = True  # outside training, splat keeps in place what stands still over a pan
    tile: Annotated[int, 16, math.inf] = 1280  # larger frames are made of overlapping tiles of at most this side


# These settings may change when a run resumes. Every other one is part of the run's name.
OPERATIONAL = {*data.OPERATIONAL, "factor", "fps", "input_fps", "slow_motion", "pin_captions", "tile"}
MODEL_SETTINGS = ("model", "width", "find_small", "deep")  # --init_from brings these along
FIXED_FACTS: tuple[str, ...] = ()  # facts about the data that may not change when a run resumes
MIDDLE_ONLY = ("sepconv", "cain")  # these backbones give the frame at t = 0.5, whatever t
COLLAGES = 800  # in all, unless there are more clips: few enough to be stored

# ---- What both share: the backbone, its samples and its loss

Weights = dict[str, Tensor]  # by name, in place of the backbone's own; empty: its own


def log_mse(frame: Tensor, target: Tensor) -> Tensor:
    """The log of each sample's MSE: minimising it maximises the mean PSNR."""
    errors = ((frame - target) ** 2).mean((1, 2, 3))
    return (errors + 1e-4).log().mean()


def check_settings(cfg: Config) -> None:
    """Refuse what would be ignored, or cannot work."""
    needs: dict[str, str] = {}
    if cfg.model != "splat":
        of_splat = ["decide_pixels", "find_scrolls", "find_small", "deep", "whole_frames", "pin_captions"]
        needs |= dict.fromkeys(of_splat, "--model=splat")
    if not cfg.collage_share:
        needs |= dict.fromkeys(["page_share", "cutouts"], "--collage_share above 0")
    if cfg.mode == "train" and not cfg.inner_steps:
        needs |= dict.fromkeys(["rates", "attenuate", "second_order", "multi_step"], "--inner_steps=1 or more")
    if cfg.loss == "superslomo" and cfg.model != "superslomo":
        needs["loss"] = "--model=superslomo, whose flows it reads"
    if cfg.mode == "train" and cfg.inner_steps:
        needs["compile"] = "--inner_steps=0, as torch.compile cannot differentiate an inner loop"
    if cfg.mode == "train" and cfg.any_t_share and cfg.model in MIDDLE_ONLY:
        needs["any_t_share"] = "a --model that reads t"
    if cfg.mode == "train" and cfg.weights and cfg.loss != "superslomo":
        needs["weights"] = "--loss=superslomo; a checkpoint to start from is --init_from"
    if cfg.size % 2:
        needs["whole_frames"] = "an even --size"
    for key, need in needs.items():
        if getattr(cfg, key) != getattr(Config, key):
            raise UserError(f"{key}={getattr(cfg, key)} needs {need}")


def build_model(cfg: Config, facts: dict, pretrained: bool) -> models.Adaptable:
    check_settings(cfg)
    if pretrained and cfg.inner_steps:  # a new run with no init_from
        data.say("meta-training an untrained backbone; the paper starts from a trained one, which --init_from gives")
    if cfg.model == "splat":
        backbone: nn.Module = models.SplatNet(cfg.width, cfg.find_scrolls, cfg.find_small, cfg.deep)
    else:
        backbone = models.INTERPOLATORS[cfg.model](cfg.width)
    losses: dict[str, Callable] = {"log_mse": log_mse, "l1": F.l1_loss, "mse": F.mse_loss}
    losses["superslomo"] = functools.partial(models.superslomo_loss, weights=cfg.weights)
    return models.Adaptable(backbone, losses[cfg.loss], cfg.rates, facts["trained_inner_steps"], cfg.attenuate)


def load_data(cfg: Config, known: dict) -> tuple[list[data.Clip], list[data.Clip], dict]:
    """The training set, the validation items, and facts: what a checkpoint keeps to rebuild the model."""
    clips, val_clips = data.load_splits(data.find_clips, cfg, may_be_video=True)
    needed = 7 if cfg.inner_steps else 3  # frames
    clips = [clip for clip in clips if len(clip.frames) >= needed]
    if cfg.mode == "train":
        data.list_cutouts(cfg.cutouts)  # a mistake in it is reported now
    windows = []
    for clip in val_clips:  # every odd frame is a target; of a septuplet, only the middle one
        length = len(clip.frames)
        targets = [3] if length == 7 else range(1, length - 1, 2)
        windows += [clip._replace(name=f"{clip.name}_{target}", target=target) for target in targets]
    if not windows or (cfg.mode == "train" and not clips):
        raise UserError(f"{cfg.data}: training needs a clip of at least {needed} frames, and validation one of 3")
    return clips, windows, {"trained_inner_steps": cfg.inner_steps}


def make_sample(train_set: list[data.Clip], cfg: Config, step: int, position: int, rng: np.random.Generator) -> dict:
    """Four inputs and then the target, uint8 [5, size, size, 3], with the target's time t."""
    clip = train_set[rng.integers(len(train_set))]
    is_splat = cfg.model == "splat"
    any_t = cfg.model not in MIDDLE_ONLY
    if cfg.collage_share and rng.random() < cfg.collage_share:
        number = int(rng.integers(math.ceil(COLLAGES / len(train_set))))  # of this clip's
        frames, t = data.make_collage(clip, number, cfg.cutouts, cfg.page_share, any_t)
    elif cfg.codec_share and rng.random() < cfg.codec_share:
        a, target, b = data.recoded_triplet(clip, int(rng.integers(len(clip.frames) - 2)))
        frames, t = [a, a, b, b, target], 0.5
    else:
        gap = int(rng.integers(3, 5)) if rng.random() < cfg.any_t_share and any_t else 2  # frames
        gaps_needed = 3 if cfg.inner_steps else 1  # the inner loop trains on the outer gaps
        gap = min(gap, (len(clip.frames) - 1) // gaps_needed)
        places, t = data.choose_frames(len(clip.frames), gap, is_splat or cfg.inner_steps > 0, rng)
        shrink = 2 if cfg.shrink_share and rng.random() < cfg.shrink_share else 1
        frames = data.read_frames(clip, places, shrink)

    frames = data.enlarge_small(frames, cfg.size)
    inputs = frames[1:3] if frames[0] is frames[1] and frames[2] is frames[3] else frames[:4]
    motion = data.whole_motion(inputs, cfg.find_scrolls, cfg.find_small) if cfg.whole_frames else None
    if not cfg.inner_steps and rng.random() < (0.35 if is_splat else 0.2):  # as in a clip of two frames
        frames = [frames[i] for i in (1, 1, 2, 2, 4)]
    tries = 2 if is_splat else 1  # the livelier of two crops: a fixed camera's frame is mostly still
    sample = data.crop_and_flip(frames, t, motion, cfg.size, tries, rng)
    early_weight = max(1 - step / cfg.multi_step, 0.03) if step < cfg.multi_step else 0  # see task_terms
    return sample | {"early_weight": np.array(early_weight, np.float32)}


def interpolate(model: models.Adaptable, weights: Weights, frames: Tensor, t: Any = 0.5, **options: Any) -> Any:
    """The backbone's frame at t, a number or a tensor [B], with `weights` in place of its own."""
    if not isinstance(t, Tensor):
        t = frames.new_full([len(frames)], t)
    t = t.view(-1, 1, 1, 1)
    return torch.func.functional_call(model.backbone, weights, (frames, t), options)


def loss_terms(model: models.Adaptable, weights: Weights, batch: dict, cfg: Config) -> dict[str, Tensor]:
    """The loss of both loops, and its terms. The batch holds frames, target, t, and with whole_frames the motion."""
    options = {"motion": batch["motion"]} if "motion" in batch else {}
    if "superslomo" in cfg.loss:
        options["parts"] = True  # the frame then comes first in a tuple, with the flows and warps
    frame = interpolate(model, weights, batch["frames"], batch["t"], **options)  # [B, 3, H, W]
    terms: dict[str, Tensor] = {cfg.loss: model.loss(frame, batch["target"])}  # add a term here, under its name
    total = torch.stack(list(terms.values())).sum()
    return {"loss": total, **terms}


# ---- The paper: an inner loop adapts the backbone to a scene, and the outer one trains it for that

INNER_BETAS = (0.9, 0.99)  # of the inner adam and adamax rules
INNER_LOSS_SCALE = 1024  # or fp16 would flush small gradients to zero


def support_loss(model: models.Adaptable, weights: Weights, frames: Tensor, cfg: Config) -> Tensor:
    """The inner loop's loss: how well the two middle frames of [4, 3, H, W] are predicted from the others."""
    height, width = frames.shape[2:]
    top = max(height - cfg.support_size, 0) // 2
    left = max(width - cfg.support_size, 0) // 2
    frames = frames[..., top : top + cfg.support_size, left : left + cfg.support_size]
    if cfg.support == "direct":
        pairs = torch.stack([frames[:2], frames[2:]], 1)  # frames 0 and 2; frames 1 and 3
    else:
        neighbours = torch.stack([frames[:3], frames[1:]], 1)
        between = interpolate(model, weights, neighbours)  # at 0.5, 1.5 and 2.5
        pairs = torch.stack([between[:2], between[1:]], 1)
    batch = {"frames": pairs, "target": frames[1:3], "t": 0.5}
    return 2 * loss_terms(model, weights, batch, cfg)["loss"]  # the paper sums the two


def support_gradients(
    model: models.Adaptable, weights: Weights, frames: Tensor, cfg: Config, create_graph: bool
) -> list[Tensor]:
    loss = support_loss(model, weights, frames, cfg) * INNER_LOSS_SCALE
    gradients = torch.autograd.grad(loss, list(weights.values()), create_graph=create_graph)
    return [gradient / INNER_LOSS_SCALE for gradient in gradients]


def inner_direction(gradient: Tensor, moments: dict[str, Tensor], count: int, rule: str) -> Tensor:
    """Where the inner optimiser goes on its step number `count`. `moments` is its state for this tensor."""
    if rule == "sgd":
        return gradient
    beta1, beta2 = INNER_BETAS
    first = beta1 * moments.get("first", 0) + (1 - beta1) * gradient
    second = beta2 * moments.get("second", torch.zeros_like(gradient))
    if rule == "adam":
        second = second + (1 - beta2) * gradient**2
        scale = (second / (1 - beta2**count) + 1e-16).sqrt()  # epsilon inside: a root has no slope at 0
    else:
        scale = second = torch.maximum(second, gradient.abs() + 1e-8)
    moments.update(first=first, second=second)
    return first / (1 - beta1**count) / scale


@torch.enable_grad()
def adapt(model: models.Adaptable, frames: Tensor, cfg: Config) -> list[Weights]:
    """The inner loop: the backbone's weights after each step on one scene's four frames [4, 3, H, W]."""
    weights: Weights = model.adapted_parameters()
    if cfg.attenuate:  # L2F: forget part of each tensor, by what this scene's gradient says
        gradients = support_gradients(model, weights, frames, cfg, create_graph=False)
        summary = torch.stack([gradient.mean() for gradient in gradients])
        logits = model.attenuator(summary).to(summary.dtype)  # half precision would round the gains to 1
        gains = (1 - model.attenuation * logits.sigmoid()).clamp(0, 1)
        weights = {name: weights[name] * gain for name, gain in zip(weights, gains)}

    moments: dict[str, dict[str, Tensor]] = {name: {} for name in weights}
    steps = []
    for step in range(cfg.inner_steps):
        gradients = support_gradients(model, weights, frames, cfg, create_graph=cfg.second_order and model.training)
        updated = {}
        for index, (name, weight) in enumerate(weights.items()):
            direction = inner_direction(gradients[index], moments[name], step + 1, cfg.inner_rule)
            rate = 1 if cfg.rates == "fixed" else model.rates[index]  # in units of inner_lr
            if cfg.rates == "per_tensor":  # more steps than were trained go on at the last one's rate
                rate = model.rates[index][: step + 1][-1]
            updated[name] = weight - cfg.inner_lr * rate * direction
        weights = updated
        steps.append(weights)
    return steps


def scene_weights(model: models.Adaptable, frames: Tensor, cfg: Config) -> Weights:
    """Outside training: the weights adapted to [1, 4, 3, H, W]. That takes four different frames."""
    repeats = map(torch.equal, frames[0], frames[0, 1:])
    if not cfg.inner_steps or any(repeats):
        return {}
    if cfg.model == "splat":
        frames, _ = models.shrink_frames(frames, cfg.decide_pixels)
    weights = adapt(model, frames[0], cfg)[-1]
    return {name: weight.detach() for name, weight in weights.items()}


class Objective(nn.Module):
    """A batch to its named loss terms. Every pass of a step is inside this one forward, as DDP needs."""

    def __init__(self, model: models.Adaptable, cfg: Config) -> None:
        super().__init__()
        self.model = model
        self.cfg = cfg

    def task_terms(self, sample: dict[str, Tensor]) -> dict[str, Tensor]:
        """The outer loop's loss on a batch of one: adapt on its four inputs, and then predict its target."""
        steps = adapt(self.model, sample["frames"][0], self.cfg)
        if not self.cfg.multi_step:
            steps = steps[-1:]
        *early, last = [loss_terms(self.model, weights, sample, self.cfg) for weights in steps]
        # MAML++: with an early_weight of 1 every step's loss counts alike; with 0, only the last one's.
        excess = sum(terms["loss"] - last["loss"] for terms in early)
        towards_early = excess * sample["early_weight"][0] / len(steps)
        return last | {"loss": last["loss"] + towards_early}

    def forward(self, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        images = models.to_float(batch["frames"]).to(batch["t"].dtype)  # [B, 5, 3, size, size]
        batch = batch | {"frames": images[:, :4], "target": images[:, 4]}
        if not self.cfg.inner_steps:  # plain training: ours, and the paper's first stage
            return loss_terms(self.model, {}, batch, self.cfg)
        means: dict[str, Tensor] = {}
        for i in range(len(images)):  # each sample is a task, with weights of its own
            sample = {key: values[i : i + 1] for key, values in batch.items()}
            for name, term in self.task_terms(sample).items():
                means[name] = means.get(name, 0) + term / len(images)
        return means


def build_optimizer(model: models.Adaptable, cfg: Config) -> torch.optim.Optimizer:
    weights = [parameter for name, parameter in model.named_parameters() if not name.startswith("rates.")]
    rates = {"params": list(model.rates), "lr": cfg.rates_lr, "weight_decay": 0}
    rates["fixed_lr"] = cfg.schedule != "plateau"  # the loop then leaves this group out of the schedule
    rates["eps"] = 1e-8 * (cfg.inner_lr or 1)  # their unit is inner_lr, which makes their gradients as much smaller
    groups: list[dict] = [{"params": weights}, rates]
    if cfg.optimizer == "muon":  # for the hidden convolutions; AdamW for the rest
        groups[0]["params"] = [weight for weight in weights if weight.shape[2:] != (3, 3)]
        kernels = [weight for weight in weights if weight.shape[2:] == (3, 3)]
        groups.append({"params": kernels, "muon": True, "like_adamw": True})
        return models.Muon(groups, cfg.lr, cfg.betas, weight_decay=cfg.weight_decay)
    if cfg.optimizer == "sgd":
        return torch.optim.SGD(groups, cfg.lr, momentum=cfg.betas[0], weight_decay=cfg.weight_decay)
    kind = torch.optim.AdamW if cfg.optimizer == "adamw" else torch.optim.Adamax
    return kind(groups, cfg.lr, cfg.betas, weight_decay=cfg.weight_decay)


def plateau_decay(history: list[dict]) -> float:
    """What the rate is multiplied by, after these evaluations: 0.2 for each six in a row without a lower val_loss."""
    stand_in = torch.optim.SGD([torch.zeros(())], lr=1.0)
    plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(stand_in, factor=0.2, patience=5, threshold=0, eps=0)
    for row in history:
        plateau.step(row["val_loss"])
    return stand_in.param_groups[0]["lr"]


def schedule(step: int, cfg: Config, history: list[dict]) -> dict[str, float]:
    """The optimiser's settings at a step. `history` holds the evaluations so far."""
    cosine = (1 + math.cos(math.pi * step / cfg.max_steps)) / 2
    decay = plateau_decay(history) if cfg.schedule == "plateau" else cosine
    warmup = min((step + 1) / (cfg.warmup_steps + 1), 1)
    return {"lr": cfg.lr * decay * warmup}


def render_pair(
    model: models.Adaptable, weights: Weights, frames: Tensor, t: float, cfg: Config, depth: int = 4
) -> Tensor:
    """A published backbone's frame at any t and of any size."""
    if cfg.model in MIDDLE_ONLY and t != 0.5 and depth:  # close in on t by halving
        half = render_pair(model, weights, frames, 0.5, cfg).clamp(0, 1)
        a, b = (frames[:, 1], half) if t < 0.5 else (half, frames[:, 2])
        half_gap = torch.stack([a, a, b, b], 1)
        return render_pair(model, weights, half_gap, 2 * t % 1, cfg, depth - 1)
    return models.in_tiles(lambda tile: interpolate(model, weights, tile, t), frames, cfg.tile)


# ---- Ours: motion that is computed once a gap, on frames that are shrunk if they are large


def render(
    model: models.Adaptable, weights: Weights, frames: Tensor, times: Sequence[float], cfg: Config
) -> Iterator[Tensor]:
    """The frames [1, 3, H, W] at these times, between the middle two of [1, 4, 3, H, W]."""
    if cfg.model != "splat":
        yield from (render_pair(model, weights, frames, t, cfg) for t in times)
        return
    small, shrink = models.shrink_frames(frames, cfg.decide_pixels)
    is_pair = torch.equal(small[:, ::3], small[:, 1:3])  # no outer frames to track
    motion = models.track_motion(small[:, 1:3] if is_pair else small, cfg.find_scrolls, cfg.find_small)
    if shrink > 1 and cfg.pin_captions:
        small = models.embolden_overlay(small, frames, motion, shrink)
    network = functools.partial(interpolate, model, weights, pin=cfg.pin_captions, as_recipe=shrink > 1)
    for t in times:
        answer = models.in_tiles(functools.partial(network, t=t), small, cfg.tile, motion)
        yield models.follow_recipe(answer, frames, shrink) if shrink > 1 else answer


# ---- Evaluate


def calibrate(model: nn.Module, train_set: Any, cfg: Config, device: torch.device) -> dict:
    """Before each evaluation: facts that are fitted on the training set, such as thresholds. This task has none."""
    return {}


def read_item(clip: data.Clip, cfg: Config, facts: dict) -> tuple[np.ndarray, ...]:
    """The four inputs of a validation item, and then its target."""
    indices = data.window_around(clip.target - 1, 2, len(clip.frames))
    return tuple(data.read_frames(clip, [*indices, clip.target]))


def psnr_and_ssim(image: np.ndarray, truth: np.ndarray) -> tuple[float, float]:
    """Of two uint8 [H, W, 3]. SSIM has the usual 11x11 Gaussian window, and leaves out the border."""
    from skimage.metrics import structural_similarity

    pair = np.stack([image, truth]) / np.float32(255)
    mse = np.mean((pair[0] - pair[1]) ** 2)
    psnr = -10 * math.log10(mse + 1e-8)
    side = min(11, *truth.shape[:2])
    window = {"gaussian_weights": True, "use_sample_covariance": False, "win_size": side - 1 + side % 2}  # it is odd
    return psnr, float(structural_similarity(*pair, data_range=1, channel_axis=2, **window))


def score(
    model: models.Adaptable, clip: data.Clip, index: int, cfg: Config, device: torch.device, loaded: tuple
) -> tuple[dict, dict]:
    """The scores of one validation item, and its pictures for the preview, by title."""
    *inputs, truth = loaded
    target = models.to_tensor(truth, device)
    frames = models.stack_frames(inputs, device)
    weights = scene_weights(model, frames, cfg)
    (frame,) = render(model, weights, frames, [0.5], cfg)
    image = models.to_image(frame)
    average = models.to_image(frames[:, 1:3].mean(1))

    row = {"val_loss": model.loss(frame, target).item()}
    row["psnr"], row["ssim"] = scores = psnr_and_ssim(image, truth)
    row["psnr_unadapted"], row["ssim_unadapted"] = scores
    if weights:
        (unadapted,) = render(model, {}, frames, [0.5], cfg)
        row["psnr_unadapted"], row["ssim_unadapted"] = psnr_and_ssim(models.to_image(unadapted), truth)
    row["baseline_psnr"], row["baseline_ssim"] = psnr_and_ssim(average, truth)
    if clip.level:
        row[f"psnr_{clip.level}"], row[f"ssim_{clip.level}"] = scores
    if cfg.mode == "eval" and cfg.output:
        data.write_image(Path(cfg.output, f"{clip.name}.png"), image)
    error = models.to_image(4 * (frame - target).abs())
    return row, {"mean of the inputs": average, "result": image, "truth": truth, "error x 4": error}


def summarize(rows: list[dict], facts: dict) -> dict[str, float]:
    keys = dict.fromkeys(key for row in rows for key in row)  # only some rows have a level of SNU-FILM
    return {key: float(np.mean([row[key] for row in rows if key in row])) for key in keys}


# ---- Predict


@torch.no_grad()
def inbetween(
    model: models.Adaptable, cfg: Config, images: Sequence[np.ndarray], times: Sequence[float] = (0.5,)
) -> list[np.ndarray]:
    """The frames at `times` in 0..1 between two images, or between the middle two of four. All uint8 [H, W, 3]."""
    if len(images) not in (2, 4) or not all(0 <= t <= 1 for t in times):
        raise UserError("inbetween needs two or four images, and times from 0 to 1")
    shape = (*images[0].shape[:2], 3)
    if any(image.dtype != np.uint8 or image.shape != shape for image in images):
        raise UserError("inbetween needs uint8 images [height, width, 3] of one size")
    if len(images) == 2:
        images = [images[0], images[0], images[1], images[1]]
    data.keep_freed_memory()  # as the command line does
    made = {1.0: images[2]}  # by time; any other that is not made is images[1]
    new = sorted({float(t) for t in times} - {0, 1})
    if new and not np.array_equal(images[1], images[2]):
        frames = models.stack_frames(images, next(model.parameters()).device)
        results = render(model, scene_weights(model, frames, cfg), frames, new, cfg)
        made.update(zip(new, map(models.to_image, results)))
    return [made.get(float(t), images[1]) for t in times]


def predict(model: models.Adaptable, cfg: Config, facts: dict, device: torch.device) -> None:
    from predict.interp import retime_files

    retime_files(functools.partial(inbetween, model, cfg), cfg)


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
