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
import math
import os
import re
import threading
import time
from collections.abc import Callable, Generator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, Dataset

import configurator
import data
import models
from configurator import Amount, Beta, Count, Share, UserError, Whole
from data import gather, save_scores, say

TASK = "interp"
BEST_METRIC = "psnr"  # chooses best.pt
HIGHER_IS_BETTER = True
Backbone = Literal["splat", "motion", "voxelflow", "superslomo", "rrin", "sepconv", "dain", "cain"]


@dataclass
class Config:
    # Both methods
    model: Backbone = "splat"  # ours, as is dain; the paper's are voxelflow, superslomo, rrin, sepconv and cain
    width: Count = 24  # of the U-Net's first level; the published ones have 32
    loss: str = "log_mse"  # a sum such as 1*l1+0.1*ssim, of l1, charbonnier, mse, log_mse, ssim, vgg and superslomo
    size: Count = 128  # of a training crop
    optimizer: Literal["adamw", "adamax", "sgd"] = "adamw"  # of the outer loop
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
    taps: Count = 51  # of sepconv's kernels
    published_layers: bool = True  # false: voxelflow, superslomo, rrin and sepconv are heads on one plain U-Net
    authors_cain: bool = False  # cain with its authors' padding and output; init_from sets it for their weights
    weights: str = "timm/vgg16.tv_in1k"  # for the vgg and superslomo losses: a Hugging Face name, or a local file
    # Ours
    decide_pixels: Whole = 320_000  # splat decides on frames shrunk to this, then only warps and mixes; 0: full size
    find_scrolls: bool = True  # splat also tries one shift of the whole picture, which lines of text need
    whole_frames: bool = False  # the loader finds the motion of whole frames and stores it; else it is found on crops
    any_t_share: Share = 0.15  # of samples: a gap of 3 or 4 frames with the target anywhere in it
    shrink_share: Share = 0.0  # of samples: frames at half their size, so with finer detail and slower motion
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
    out_dir: str = ""  # empty: out/<script>/<changed settings>-<hash of settings and source>
    ckpt: str = ""  # for eval and predict; empty: the newest best.pt
    max_minutes: Amount = 0.0  # save and stop after this long; 0: no limit
    device: Literal["auto", "cpu", "cuda"] = "auto"  # auto: CUDA if every rank can have a GPU
    compile: bool = False  # torch.compile the training step
    num_workers: Whole = 0  # loader processes for each rank
    log_every: Whole = 50  # steps; 0: only at the end
    eval_every: Whole = 2000  # steps; 0: only at the end
    save_every: Whole = 500  # steps; 0: only with an evaluation or a stop
    keep_every: Whole = 0  # steps between numbered checkpoints; 0: none
    input: str = ""  # predict: a video, or a folder of frames
    output: str = ""  # the folder that predict, or eval, writes to; predict also takes a video's name
    factor: Count = 2  # predict: frames out for each frame in
    fps: Amount = 0.0  # predict: the frame rate to reach, in place of factor
    input_fps: Amount = 24.0  # predict: the frame rate of a folder of frames
    slow_motion: bool = False  # predict: play the new frames at the input's rate, without audio
    pin_captions: bool = True  # outside training, splat keeps in place what stands still over a pan
    tile: Count = 1280  # larger frames are made of overlapping tiles of at most this side


# These settings may change when a run resumes. Every other one is part of the run's name.
OPERATIONAL = {*data.OPERATIONAL, "factor", "fps", "input_fps", "slow_motion", "pin_captions", "tile"}
MODEL_SETTINGS = ("model", "width", "taps", "published_layers", "authors_cain")  # init_from brings these along
FIXED_FACTS: tuple[str, ...] = ()  # facts about the data that a resumed run must find unchanged

# ---- What both share: losses, backbones and samples

Weights = dict[str, Tensor]  # by name, in place of the backbone's own; empty: its own


def charbonnier(frame: Tensor, target: Tensor) -> Tensor:
    return ((frame - target) ** 2 + 1e-6).sqrt().mean()


def log_mse(frame: Tensor, target: Tensor) -> Tensor:
    """Each sample's PSNR, in effect."""
    errors = ((frame - target) ** 2).mean((1, 2, 3))
    return (errors + 1e-4).log().mean()


def ssim_loss(frame: Tensor, target: Tensor) -> Tensor:
    return (1 - models.gaussian_ssim(frame, target)) / 2


LOSSES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "l1": F.l1_loss,
    "charbonnier": charbonnier,
    "mse": F.mse_loss,
    "log_mse": log_mse,
    "ssim": ssim_loss,
    "vgg": models.vgg_loss,
    "superslomo": F.l1_loss,  # in validation, which has the frame alone; training also reads the flows
}


def loss_weights(text: str) -> dict[str, float]:
    """From "1*l1+0.1*ssim" to {"l1": 1.0, "ssim": 0.1}."""
    weights: dict[str, float] = {}
    for part in text.lower().replace(" ", "").split("+"):
        term = re.fullmatch(r"(?:(?P<weight>\d*\.?\d+(?:e-\d+)?)\*)?(?P<name>\w+)", part)
        if not term or term["name"] not in LOSSES or term["name"] in weights:
            raise UserError(f"loss={text!r}: expected a sum such as 1*l1+0.1*ssim, of {', '.join(LOSSES)}")
        weights[term["name"]] = float(term["weight"] or 1)
    return weights


@models.full_precision
def loss_terms(frame: Tensor, target: Tensor, cfg: Config, parts: Any = None) -> dict[str, Tensor]:
    """`parts` are Super SloMo's flows and warps."""
    losses = LOSSES | {"vgg": functools.partial(models.vgg_loss, weights=cfg.weights)}
    if parts:
        losses["superslomo"] = lambda _, target: models.superslomo_loss(parts, target, cfg.weights)
    terms = {name: weight * losses[name](frame, target) for name, weight in loss_weights(cfg.loss).items()}
    total = torch.stack(list(terms.values())).sum()
    return {"loss": total, **terms}


def build_model(cfg: Config, facts: dict, pretrained: bool) -> models.Adaptable:
    if "superslomo" in loss_weights(cfg.loss) and not (cfg.model == "superslomo" and cfg.published_layers):
        raise UserError(f"loss={cfg.loss!r} reads the flows of the published Super SloMo; use --model=superslomo")
    if cfg.tile < 16:
        raise UserError(f"tile={cfg.tile}: a tile needs a side of at least 16 pixels, and works well from 512")
    if cfg.mode == "train" and not cfg.inner_steps and (cfg.rates != "fixed" or cfg.attenuate):
        raise UserError("learned rates and attenuation need --inner_steps=1 or more")
    if cfg.mode == "train" and cfg.inner_steps and cfg.compile:
        raise UserError("torch.compile cannot differentiate an inner loop; use --compile=false")
    if pretrained and cfg.inner_steps:  # a new run with no init_from
        say("meta-training an untrained backbone; the paper starts from a trained one, which --init_from gives")
    return models.Adaptable(models.build_interpolator(cfg), cfg.rates, facts["trained_inner_steps"], cfg.attenuate)


def load_data(cfg: Config) -> tuple[list[data.Clip], list[data.Clip], dict]:
    """The training set, the validation items, and facts about the data that the model needs."""
    clips, val_clips = data.load_splits(data.find_clips, cfg, may_be_video=True)
    needed = 7 if cfg.inner_steps else 3  # frames
    clips = [clip for clip in clips if len(clip.frames) >= needed]
    if cfg.mode == "train":
        data.list_cutouts(cfg.cutouts)  # a mistake in it is reported now
    windows = []
    for clip in val_clips:  # every odd frame is a target; of a septuplet, only the middle one
        targets = [3] if len(clip.frames) == 7 else range(1, len(clip.frames) - 1, 2)
        windows += [clip._replace(name=f"{clip.name}_{target}", target=target) for target in targets]
    if not windows or (cfg.mode == "train" and not clips):
        raise UserError(f"{cfg.data}: training needs a clip of at least {needed} frames, and validation one of 3")
    return clips, windows, {"trained_inner_steps": cfg.inner_steps}


def make_sample(
    train_set: list[data.Clip], cfg: Config, step: int, position: int, rng: np.random.Generator
) -> dict[str, np.ndarray]:
    """Four inputs and then the target, uint8 [5, size, size, 3]: cropped, flipped, and perhaps played backwards."""
    crop = data.draw_crop(train_set[rng.integers(len(train_set))], cfg, rng)
    early_weight = max(1 - step / cfg.multi_step, 0.03) if step < cfg.multi_step else 0
    sample = {"frames": crop.frames, "t": np.array(crop.t, np.float32)}
    sample["early_weight"] = np.array(early_weight, np.float32)
    if cfg.whole_frames and cfg.model == "splat":
        sample["motion"] = data.crop_motion(crop, cfg.find_scrolls)
    if cfg.whole_frames and cfg.model == "motion":
        sample["motion"] = data.crop_motion_at_t(crop)
    return sample


def interpolate(
    model: models.Adaptable, weights: Weights, frames: Tensor, t: Tensor | float = 0.5, *motion: Tensor, **options: bool
) -> Any:
    """The backbone's answer with `weights` in place of its own."""
    if not isinstance(t, Tensor):
        t = frames.new_full([len(frames)], t)
    return torch.func.functional_call(model.backbone, weights, (frames, t.view(-1, 1, 1, 1), *motion), options)


def _terms_of(
    model: models.Adaptable, weights: Weights, frames: Tensor, target: Tensor, cfg: Config, *query: Tensor
) -> dict[str, Tensor]:
    """The loss terms of that answer. `query` is t, and the motion if it is known."""
    if "superslomo" in loss_weights(cfg.loss):
        parts = interpolate(model, weights, frames, *query, parts=True)
        return loss_terms(parts.frame, target, cfg, parts)
    return loss_terms(interpolate(model, weights, frames, *query), target, cfg)


# ---- The paper: an inner loop adapts the backbone to a scene, and the outer one trains it for that

INNER_BETAS = (0.9, 0.99)  # of the inner adam and adamax rules
INNER_LOSS_SCALE = 1024  # or fp16 would flush small gradients to zero


def support_loss(model: models.Adaptable, weights: Weights, frames: Tensor, cfg: Config) -> Tensor:
    """How well the two middle frames of [4, 3, H, W] are predicted from the others."""
    height, width = frames.shape[2:]
    top = max(height - cfg.support_size, 0) // 2
    left = max(width - cfg.support_size, 0) // 2
    frames = frames[..., top : top + cfg.support_size, left : left + cfg.support_size]
    if cfg.support == "direct":
        pairs = torch.stack([frames[:2], frames[2:]], 1)  # frames 0 and 2; frames 1 and 3
    else:
        between = interpolate(model, weights, torch.stack([frames[:3], frames[1:]], 1))  # at 0.5, 1.5 and 2.5
        pairs = torch.stack([between[:2], between[1:]], 1)
    mean_loss = _terms_of(model, weights, pairs, frames[1:3], cfg)["loss"]
    return 2 * mean_loss  # the paper sums the two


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
    size = moments.get("size", torch.zeros_like(gradient))
    mean = beta1 * moments.get("mean", 0) + 0.1 * gradient
    if rule == "adam":
        size = beta2 * size + 0.01 * gradient**2
        scale = (size / (1 - beta2**count) + 1e-16).sqrt()  # epsilon inside: a root has no slope at 0
    else:
        size = torch.maximum(beta2 * size, gradient.abs() + 1e-8)
        scale = size
    moments.update(mean=mean, size=size)
    return mean / (1 - beta1**count) / scale


def inner_rate(model: models.Adaptable, index: int, step: int, cfg: Config) -> Tensor | float:
    """The rate of the backbone's tensor number `index` at an inner step."""
    if cfg.rates == "fixed":
        return cfg.inner_lr
    rate = model.rates[index]
    if cfg.rates == "per_tensor":
        rate = rate[min(step, len(rate) - 1)]  # more steps than were trained go on at the last one's rate
    return cfg.inner_lr * rate


@torch.enable_grad()
def adapt(model: models.Adaptable, frames: Tensor, cfg: Config) -> list[Weights]:
    """The inner loop: the backbone's weights after each step on one scene's four frames [4, 3, H, W]."""
    weights: Weights = models.adapted_parameters(model.backbone)
    if cfg.attenuate:  # L2F: forget part of each tensor, by what this scene's gradient says
        gradients = support_gradients(model, weights, frames, cfg, create_graph=False)
        summary = torch.stack([gradient.mean() for gradient in gradients])
        keep = (1 - model.attenuation * model.attenuator(summary).sigmoid()).clamp(0, 1)
        weights = {name: weight * share for (name, weight), share in zip(weights.items(), keep)}

    moments: dict[str, dict[str, Tensor]] = {name: {} for name in weights}
    steps = []
    for step in range(cfg.inner_steps):
        gradients = support_gradients(model, weights, frames, cfg, create_graph=cfg.second_order and model.training)
        updated = {}
        for index, (name, weight) in enumerate(weights.items()):
            direction = inner_direction(gradients[index], moments[name], step + 1, cfg.inner_rule)
            updated[name] = weight - inner_rate(model, index, step, cfg) * direction
        weights = updated
        steps.append(weights)
    return steps


def scene_weights(model: models.Adaptable, frames: Tensor, cfg: Config) -> Weights:
    """Weights adapted to [1, 4, 3, H, W]; none if it has fewer than four different frames."""
    if not cfg.inner_steps or any(torch.equal(frames[0, i], frames[0, i + 1]) for i in range(3)):
        return {}
    weights = adapt(model, _working_frames(frames, cfg)[0], cfg)[-1]
    return {name: weight.detach() for name, weight in weights.items()}


class Objective(nn.Module):
    """A batch to its named loss terms. Every pass of a step is inside this one forward, as DDP needs."""

    def __init__(self, model: models.Adaptable, cfg: Config) -> None:
        super().__init__()
        self.model = model
        self.cfg = cfg

    def query_terms(self, weights: Weights, frames: Tensor, *query: Tensor) -> dict[str, Tensor]:
        """The loss of predicting the fifth frame from the first four."""
        return _terms_of(self.model, weights, frames[:, :4], frames[:, 4], self.cfg, *query)

    def task_terms(self, frames: Tensor, early_weight: Tensor, *query: Tensor) -> dict[str, Tensor]:
        """The loss of one sample, after adapting to it."""
        steps = adapt(self.model, frames[0, :4], self.cfg)
        if not self.cfg.multi_step:
            steps = steps[-1:]
        *early, last = [self.query_terms(weights, frames, *query) for weights in steps]
        # MAML++: with an early_weight of 1 every step's loss counts alike; with 0, only the last one's.
        excess = sum(terms["loss"] - last["loss"] for terms in early)
        towards_early = excess * early_weight[0] / len(steps)
        return last | {"loss": last["loss"] + towards_early}

    def forward(self, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        frames = models.to_float(batch["frames"]).to(batch["t"].dtype)  # [B, 5, 3, size, size]
        query = [batch[key] for key in ("t", "motion") if key in batch]
        if not self.cfg.inner_steps:  # plain training: ours, and the paper's first stage
            return self.query_terms({}, frames, *query)
        tasks = []
        for i in range(len(frames)):
            own_query = [tensor[i : i + 1] for tensor in query]
            tasks.append(self.task_terms(frames[i : i + 1], batch["early_weight"][i : i + 1], *own_query))
        return {key: torch.stack([terms[key] for terms in tasks]).mean() for key in tasks[0]}


def build_optimizer(model: models.Adaptable, cfg: Config) -> torch.optim.Optimizer:
    weights = [parameter for name, parameter in model.named_parameters() if not name.startswith("rates.")]
    rates = {"params": list(model.rates), "lr": cfg.rates_lr, "weight_decay": 0, "fixed_lr": cfg.schedule != "plateau"}
    rates["eps"] = 1e-8 * (cfg.inner_lr or 1)  # their unit is inner_lr, which makes their gradients as much smaller
    groups: list[dict] = [{"params": weights}, rates]
    if cfg.optimizer == "sgd":
        return torch.optim.SGD(groups, cfg.lr, momentum=cfg.betas[0], weight_decay=cfg.weight_decay)
    kind = torch.optim.AdamW if cfg.optimizer == "adamw" else torch.optim.Adamax
    return kind(groups, cfg.lr, cfg.betas, weight_decay=cfg.weight_decay)


def schedule(step: int, cfg: Config, history: list[dict]) -> dict[str, float]:
    """The optimiser's settings at a step. `history` holds the evaluations so far."""
    cosine = (1 + math.cos(math.pi * step / cfg.max_steps)) / 2
    decay = models.plateau_decay(history) if cfg.schedule == "plateau" else cosine
    warmup = min((step + 1) / (cfg.warmup_steps + 1), 1)
    return {"lr": cfg.lr * decay * warmup}


# ---- Ours: motion that is computed once a gap, and a frame at any time and size


def _working_frames(frames: Tensor, cfg: Config, motion: Tensor | None = None) -> Tensor:
    """What the backbone sees. Only splat can take its answer back to a larger size."""
    pixels = cfg.decide_pixels if cfg.model == "splat" else 0
    return models.shrink_frames(frames, pixels, motion if cfg.pin_captions else None)


def scene_motion(frames: Tensor, cfg: Config) -> Tensor | None:
    """The motion that serves every t of a gap, if the backbone has such a thing."""
    if cfg.model != "splat":
        return None
    frames = _working_frames(frames, cfg)
    is_pair = torch.equal(frames[:, ::3], frames[:, 1:3])  # no outer frames to track
    return models.track_motion(frames[:, 1:3] if is_pair else frames, cfg.find_scrolls)


def render(
    model: models.Adaptable,
    weights: Weights,
    frames: Tensor,
    t: float,
    cfg: Config,
    depth: int = 4,
    motion: Tensor | None = None,
    small: Tensor | None = None,
) -> Tensor:
    """The frame at t, for any t and any size. The gap's motion and working frames may be at hand."""
    if data.middle_only(cfg) and t != 0.5 and depth:  # close in on t by halving
        half = render(model, weights, frames, 0.5, cfg).clamp(0, 1)
        a, b = (frames[:, 1], half) if t < 0.5 else (half, frames[:, 2])
        return render(model, weights, torch.stack([a, a, b, b], 1), 2 * t % 1, cfg, depth - 1)
    if motion is None:
        motion = scene_motion(frames, cfg)
    if small is None:
        small = _working_frames(frames, cfg, motion)
    options = {} if small is frames else {"as_recipe": True}
    network = functools.partial(interpolate, model, weights)
    answer = models.in_tiles(lambda tile, *part: network(tile, t, *part, **options), small, cfg.tile, motion)
    return answer if small is frames else models.follow_recipe(answer, frames, cfg.decide_pixels)


# ---- Evaluate


def read_item(clip: data.Clip, cfg: Config, facts: dict) -> tuple[np.ndarray, ...]:
    """The four inputs of a validation item, and then its target."""
    indices = data.window_around(clip.target - 1, 2, len(clip.frames))
    return tuple(data.read_frames(clip, [*indices, clip.target]))


def score(
    model: models.Adaptable, clip: data.Clip, index: int, cfg: Config, device: torch.device, loaded: tuple | None = None
) -> tuple[dict, list]:
    """The scores of one validation item, and its row of the preview."""
    *inputs, truth = loaded or read_item(clip, cfg, {})
    frames = models.stack_frames(inputs, device)
    target = models.to_tensor(truth, device)
    weights = scene_weights(model, frames, cfg)
    motion = scene_motion(frames, cfg)
    unadapted = render(model, {}, frames, 0.5, cfg, motion=motion)
    frame = render(model, weights, frames, 0.5, cfg, motion=motion) if weights else unadapted
    average = frames[:, 1:3].mean(1)

    row = {"val_loss": loss_terms(frame, target, cfg)["loss"].item()}
    row["psnr"], row["ssim"] = models.psnr_and_ssim(frame, target)
    row["psnr_unadapted"], row["ssim_unadapted"] = models.psnr_and_ssim(unadapted, target)
    row["baseline_psnr"], row["baseline_ssim"] = models.psnr_and_ssim(average, target)
    if clip.level:
        row[f"psnr_{clip.level}"] = row["psnr"]
        row[f"ssim_{clip.level}"] = row["ssim"]
    if cfg.mode == "eval" and cfg.output:
        data.write_image(Path(cfg.output, f"{clip.name}.png"), models.to_image(frame))
    error = 4 * (frame - target).abs()
    return row, [models.to_image(picture) for picture in (average, frame, target, error)]


def summarize(rows: list[dict], facts: dict) -> dict[str, float]:
    keys = dict.fromkeys(key for row in rows for key in row)  # a level's keys are only in its own rows
    return {key: float(np.mean([row[key] for row in rows if key in row])) for key in keys}


# ---- Predict


@torch.no_grad()
def inbetween(
    model: models.Adaptable, cfg: Config, images: Sequence[np.ndarray], times: Sequence[float] = (0.5,)
) -> list[np.ndarray]:
    """The frames at `times` in 0..1 between two images, or between the middle two of four. All uint8 [H, W, 3]."""
    if len(images) not in (2, 4) or not all(0 <= t <= 1 for t in times):
        raise UserError("inbetween needs two or four images, and times from 0 to 1")
    if any(image.dtype != np.uint8 or image.shape != (*images[0].shape[:2], 3) for image in images):
        raise UserError("inbetween needs uint8 images [height, width, 3] of one size")
    if len(images) == 2:
        images = [images[0], images[0], images[1], images[1]]
    data.keep_freed_memory()  # as the command line does
    results = [images[2] if t == 1 else images[1] for t in times]
    new = [i for i, t in enumerate(times) if 0 < t < 1]
    if new and not np.array_equal(images[1], images[2]):
        frames = models.stack_frames(list(images), next(model.parameters()).device)
        weights = scene_weights(model, frames, cfg)
        motion = scene_motion(frames, cfg)
        small = _working_frames(frames, cfg, motion)
        for i in new:
            frame = render(model, weights, frames, float(times[i]), cfg, motion=motion, small=small)
            results[i] = models.to_image(frame)
    return results


def predict(model: models.Adaptable, cfg: Config, facts: dict, device: torch.device) -> None:
    from predict.interp import retime_files

    retime_files(functools.partial(inbetween, model, cfg), cfg, device)


# ---- Train: from here on, the five scripts are the same

RANK = int(os.environ.get("RANK", 0))  # torchrun sets these two
WORLD = int(os.environ.get("WORLD_SIZE", 1))
STOP = threading.Event()  # set by Ctrl-C and its like: finish the step, save and leave
PATIENCE = 25  # steps in a row without a finite loss and gradient, before the run gives up


def train(cfg: Config, device: torch.device) -> dict:
    """Train to cfg.max_steps, or until told to stop. Returns the last scores."""
    deadline = time.monotonic() + 60 * (cfg.max_minutes or math.inf)
    state = run.open(cfg)  # the last checkpoint in the run's folder; empty if the run is new
    step = state.get("step", 0)
    skipped = state.get("skipped", 0)
    history = state.get("history", [])  # one row for each evaluation

    # Data and model.
    train_set, val_items, facts = load_data(cfg)
    facts = run.check_data(cfg, state, facts)
    if not state:
        run.check_validation(read_item, val_items, cfg, facts)
    torch.manual_seed(cfg.seed)
    model = build_model(cfg, facts, pretrained=not (state or cfg.init_from))
    if state:
        models.load_weights(model, state["model"], run.folder)
    elif cfg.init_from:
        models.adopt_weights(model, read_checkpoint(run.path_of(cfg.init_from)), cfg.init_from)

    # DDP and compile wrap the objective, so `model` stays the bare network that is scored and saved.
    if device.type == "cuda" and WORLD > 1:
        model = nn.SyncBatchNorm.convert_sync_batchnorm(model)
    objective: nn.Module = Objective(model, cfg).to(device)
    extras = models.trained_beside(objective, model)  # such as a critic; mostly empty
    if WORLD > 1:
        objective = distribute(objective, device)
    forward = torch.compile(objective) if cfg.compile else objective

    # Precision and optimiser. Each group follows the schedule at its own multiple of cfg.lr, unless it has "fixed_lr".
    dtype = choose_dtype(cfg, device)
    scaler = torch.amp.GradScaler(device.type, enabled=dtype == torch.float16)  # otherwise it does nothing
    optimizer = build_optimizer(model, cfg)
    if list(extras.parameters()):
        optimizer.add_param_group({"params": extras.parameters()})
    multiples = [group["lr"] / (cfg.lr or 1) for group in optimizer.param_groups]
    if state:
        models.load_weights(extras, state.get("extras", {}), run.folder)
        optimizer.load_state_dict(state["optimizer"])
        scaler.load_state_dict(state["scaler"] or scaler.state_dict())
    size = sum(parameter.numel() for parameter in model.parameters())
    say(f"{run.folder}: {size:,} parameters, {WORLD} rank(s), {device.type}, {dtype}")

    def write(name: str) -> None:
        checkpoint = {"step": step, "skipped": skipped, "config": asdict(cfg), "facts": facts}
        checkpoint |= {"model": model.state_dict(), "extras": extras.state_dict()}
        checkpoint |= {"optimizer": optimizer.state_dict(), "scaler": scaler.state_dict()}
        with run.writing(name) as file:
            torch.save(checkpoint | run.records(history), file)

    def save(name: str) -> None:
        gather(lambda: write(name) if RANK == 0 else None)  # so that a full disk stops every rank

    data.on_stop_signals(lambda *_: STOP.set())
    if not state:
        save("last.pt")  # claims the folder
    log = run.start_log(cfg, state)
    batches = load_batches(train_set, cfg, step, device)
    bar = data.progress(total=cfg.max_steps, initial=step)
    statistics = models.copy_buffers(objective)  # BatchNorm's, as of the last update
    failures = 0  # steps in a row that met a NaN
    updating = False
    stopping = False

    try:
        while not stopping:
            # Evaluate, unless the checkpoint that we resumed from already has this step's scores.
            if due(step, cfg.eval_every, cfg) and not (history and history[-1]["step"] == step):
                with log.paused():
                    metrics, preview = evaluate(model, val_items, cfg, facts, device, deadline)
                history.append({"step": step} | metrics)
                log.write("val", step, metrics, preview)
                if run.best_row(history) is history[-1]:
                    save("best.pt")
                save("last.pt")
                say(f"step {step}: {BEST_METRIC} {metrics[BEST_METRIC]:.4g}")
            if step == cfg.max_steps:
                run.warn_if_no_better(history)
                return history[-1]

            # This step's data, seed and learning rate. All three follow from `step`, so a resume is exact.
            micro_batches = [next(batches) for _ in range(cfg.grad_accum)]
            began = time.monotonic()
            torch.manual_seed(hash((cfg.seed, step, RANK)) % 2**32)  # for dropout
            settings = schedule(step, cfg, history)
            for group, multiple in zip(optimizer.param_groups, multiples):
                if not group.get("fixed_lr"):
                    group.update(settings, lr=settings["lr"] * multiple)

            # Forward and backward.
            totals: dict[str, Tensor] = {}
            for batch in micro_batches:
                if isinstance(objective, DDP):
                    objective.require_backward_grad_sync = batch is micro_batches[-1]  # average once a step
                with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
                    terms = forward(batch)
                scaler.scale(terms["loss"] / cfg.grad_accum).backward()
                for name, term in terms.items():
                    totals[name] = totals.get(name, 0) + term.detach().float() / cfg.grad_accum
            scaler.unscale_(optimizer)
            totals["grad_norm"] = nn.utils.clip_grad_norm_(objective.parameters(), cfg.grad_clip or math.inf)

            # The ranks agree on the figures and on whether to stop. This is the step's one wait for the device.
            totals["stop"] = torch.full((), float(should_stop(deadline)), device=device)
            figures = mean_over_ranks(totals)
            stopping = figures.pop("stop") > 0

            # Update the weights, or skip the step on every rank if any of them met a NaN.
            updating = True
            if math.isfinite(sum(figures.values())):
                optimizer.step()
                statistics = models.copy_buffers(objective)
                failures = 0
            else:
                models.restore_buffers(objective, statistics)
                overflow = math.isfinite(figures["loss"]) and scaler.get_scale() > 1  # the scaler is finding its range
                if not overflow:
                    failures += 1
                    skipped += 1
            scaler.update()
            optimizer.zero_grad()
            step += 1
            updating = False
            if failures == PATIENCE or skipped == cfg.max_steps:
                raise UserError(f"no finite loss and gradient since step {step - failures}; try a lower --lr")

            # Log and save. An evaluation may be cut short, so a save also comes before each.
            bar.update()
            log.add(figures, began)
            if due(step, cfg.log_every, cfg) and (means := log.means()):
                log.write("train", step, means | {"lr": optimizer.param_groups[0]["lr"], "skipped": skipped})
                bar.set_postfix(loss=means["loss"], refresh=False)
            keep = cfg.keep_every and step % cfg.keep_every == 0
            if keep:
                save(f"step_{step:07}.pt")
            if keep or stopping or due(step, cfg.save_every, cfg) or due(step, cfg.eval_every, cfg):
                save("last.pt")
    except KeyboardInterrupt:
        say("the evaluation was cut short, and will start again")
    except Exception:
        # Save the finished steps, but never half of one. NCCL, unlike gloo, leaves rank 0 waiting for a failed rank.
        if not updating and skipped < cfg.max_steps and (RANK == 0 or device.type == "cuda"):
            with contextlib.suppress(Exception):  # if this fails too, the first error is the one to show
                models.restore_buffers(objective, statistics)
                write("last.pt")
                say(f"saved step {step}; the same command resumes")
        raise
    finally:
        batches.close()
        bar.close()
        log.close()
        run.close()
    say(f"stopped at step {step}; the same command resumes")
    return {"step": step, "stopped": True}


def due(step: int, every: int, cfg: Config) -> bool:
    """True every so many steps (0: never), and at the last one."""
    return step == cfg.max_steps or (step > 0 and every > 0 and step % every == 0)


def should_stop(deadline: float) -> bool:
    return STOP.is_set() or time.monotonic() > deadline


class Samples(Dataset):
    """Sample i of a run is a function of the seed and i alone, whatever the ranks, workers and restarts."""

    def __init__(self, train_set: Any, cfg: Config) -> None:
        self.train_set = train_set
        self.cfg = cfg

    def __getitem__(self, index: int) -> dict:
        rng = np.random.default_rng([self.cfg.seed, index])
        step, position = divmod(index, self.cfg.batch_size)
        for _ in range(200):  # after an unreadable file, draw again
            try:
                return make_sample(self.train_set, self.cfg, step, position, rng)
            except data.BadFile as error:
                data.warn_once(f"left out: {error}")
        raise UserError(f"{self.cfg.data}: hardly any training file can be read")


def load_batches(train_set: Any, cfg: Config, first_step: int, device: torch.device) -> Generator[dict]:
    """This rank's micro-batches from `first_step` on: of every WORLD in a row, it takes the RANK-th."""
    size = cfg.batch_size // (WORLD * cfg.grad_accum)
    starts = range(first_step * cfg.batch_size + RANK * size, cfg.max_steps * cfg.batch_size, WORLD * size)
    loader = DataLoader(
        Samples(train_set, cfg),
        batch_sampler=(list(range(start, start + size)) for start in starts),
        num_workers=cfg.num_workers,
        pin_memory=device.type == "cuda",
        worker_init_fn=data.ignore_signals,  # the rank must outlive a signal to save, and so must its loader
    )
    batches = iter(loader)
    try:
        for batch in batches:
            yield {key: x.to(device, non_blocking=True) if torch.is_tensor(x) else x for key, x in batch.items()}
    finally:
        if hasattr(batches, "_shutdown_workers"):
            batches._shutdown_workers()  # they ignore SIGTERM, so an exit would wait for them for ever


def evaluate(
    model: nn.Module, items: list, cfg: Config, facts: dict, device: torch.device, deadline: float = math.inf
) -> tuple[dict, np.ndarray]:
    """The metrics of the validation items, in float32, and a preview. Each rank scores its share."""
    if cfg.debug:
        items = items[:8]
    if WORLD > 1:
        for buffer in model.buffers():
            dist.broadcast(buffer, 0)  # score the BatchNorm statistics that are saved
    model.eval()
    allow_tf32(False)
    scored = data.interleave(gather(score_share, model, items, cfg, facts, device, deadline))
    allow_tf32(cfg.mode == "train")
    model.train()

    rows = [row for row, _ in scored]
    if cfg.mode == "eval" and cfg.output and RANK == 0:
        save_scores(Path(cfg.output), items, rows, facts)
    metrics = data.plain(summarize(rows, facts))
    has_sound_weights = all(parameter.isfinite().all() for parameter in model.parameters())
    if not has_sound_weights or not math.isfinite(metrics.get("val_loss", 0)):
        metrics[BEST_METRIC] = math.nan  # NaN answers, once rounded to pixels or labels, would still get a score
    return metrics, data.stack_rows([picture for _, picture in scored if picture is not None])


@torch.no_grad()
def score_share(model: Any, items: list, cfg: Config, facts: dict, device: torch.device, deadline: float) -> list:
    preview_every = math.ceil(len(items) / 6)  # the preview has six rows
    share = []
    for i, loaded in run.read_share(read_item, items, cfg, facts):
        if should_stop(deadline):
            raise KeyboardInterrupt
        if isinstance(loaded, data.BadFile):
            raise loaded
        row, pictures = score(model, items[i], i, cfg, device, loaded)
        share.append((row, data.picture_row(pictures) if i % preview_every == 0 else None))
    return share


# ---- Devices and ranks


def set_up_device(cfg: Config) -> torch.device:
    """Choose this rank's device, and join the other ranks."""
    store = data.meet_ranks() if WORLD > 1 else None
    device = torch.device("cpu")
    if data.takes_cuda(cfg, TASK, store):  # if not, it says why
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        torch.cuda.set_device(device)
        allow_tf32(cfg.mode == "train")
        torch.backends.cudnn.benchmark = cfg.mode == "train"
    if WORLD > 1:
        dist.init_process_group(
            "nccl" if device.type == "cuda" else "gloo",
            store=store,
            rank=RANK,
            world_size=WORLD,
            device_id=device if device.type == "cuda" else None,
            timeout=datetime.timedelta(hours=12),  # a rank may wait out another's evaluation, or its long video
        )
    return device


def allow_tf32(allowed: bool) -> None:
    """TF32 keeps 10 of float32's 23 bits on a GPU: enough to train, but not to score."""
    torch.backends.cuda.matmul.allow_tf32 = allowed
    torch.backends.cudnn.allow_tf32 = allowed


def choose_dtype(cfg: Config, device: torch.device) -> torch.dtype:
    if cfg.dtype != "auto":
        return getattr(torch, cfg.dtype)
    if device.type == "cpu":
        return torch.float32
    return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16


def distribute(objective: nn.Module, device: torch.device) -> nn.Module:
    """Wrap the objective so that its backward pass averages the gradients over the ranks."""
    wrapped = DDP(objective, gradient_as_bucket_view=True)
    wrapped.broadcast_buffers = False  # only evaluation reads BatchNorm's statistics, and it sends them itself
    if device.type == "cpu" and WORLD > 2:  # a sum of two has no order
        wrapped.register_comm_hook(None, mean_in_rank_order)
    return wrapped


def mean_in_rank_order(_: object, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    """DDP regroups its buckets after a start, which reorders an all-reduce's sums. This keeps a resume exact."""
    parts = [torch.empty_like(bucket.buffer()) for _ in range(WORLD)]
    dist.all_gather(parts, bucket.buffer())
    result: torch.futures.Future[Tensor] = torch.futures.Future()
    result.set_result(functools.reduce(torch.add, parts) / WORLD)
    return result


def mean_over_ranks(scalars: dict[str, Tensor]) -> dict[str, float]:
    means = torch.stack(list(scalars.values())) / WORLD
    if WORLD > 1:
        dist.all_reduce(means)
    return dict(zip(scalars, means.tolist()))


# ---- Checkpoints and the command line


def read_checkpoint(path: Path) -> dict:
    with run.reading(path):
        state = dict(torch.load(path, map_location="cpu", weights_only=True))
    return run.complete(models.from_authors(state), path)


def restore(state: dict, path: Path, given: dict, device: torch.device) -> tuple[Any, Config]:
    """A checkpoint's model, ready to answer, and its settings under those that were given."""
    cfg = run.settings_of(state, given)
    model = build_model(cfg, state["facts"], pretrained=False).to(device).eval()
    models.load_weights(model, state["model"], path)
    allow_tf32(False)
    return model, cfg


def load(ckpt: str | Path = "pretrained", device: str = "cpu", **settings: object) -> tuple[Any, Config]:
    """For use from Python: the model and the settings of a checkpoint, as predict has them."""
    path = run.path_of(ckpt)
    return restore(read_checkpoint(path), path, settings | {"mode": "predict"}, torch.device(device))


def eval_or_predict(given: dict, device: torch.device) -> dict | None:
    path, state = run.choose_checkpoint(Config(**given))
    model, cfg = restore(state, path, given, device)
    if cfg.mode == "predict":
        with torch.no_grad(), run.predicting(cfg):
            predict(model, cfg, state["facts"], device)
        return None
    deadline = time.monotonic() + 60 * (cfg.max_minutes or math.inf)
    _, items, _ = load_data(cfg)
    run.check_validation(read_item, items, cfg, state["facts"])
    metrics, _ = evaluate(model, items, cfg, state["facts"], device, deadline)
    return {"step": state["step"]} | metrics


def main() -> None:
    with run.from_command_line() as cfg:
        device = set_up_device(cfg)
        torch.set_anomaly_enabled(cfg.debug)
        result = train(cfg, device) if cfg.mode == "train" else eval_or_predict(run.given, device)
        run.report(cfg, result)
    if WORLD > 1:
        dist.barrier()
        dist.destroy_process_group()  # not after an error: NCCL would wait for the other ranks


# The run's folder, name, lock and records, and the choice of a checkpoint.
run = data.Run(
    __file__, Config, TASK, BEST_METRIC, HIGHER_IS_BETTER, OPERATIONAL, MODEL_SETTINGS, FIXED_FACTS, read_checkpoint
)
__getattr__ = configurator.moved_names(globals())  # names that now live in other files

if __name__ == "__main__":
    main()
