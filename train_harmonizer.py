"""Image harmonization: match a pasted object to its background with six readable colour filters.

    python train_harmonizer.py                                          # built-in scenes
    python train_harmonizer.py config/harmonizer_cpu.py --data=photos
    torchrun --nproc_per_node=4 train_harmonizer.py --lr=3e-4
    python train_harmonizer.py --mode=predict --input=composite.jpg --mask=mask.png --output=result

After Ke et al., "Harmonizer" (ECCV 2022). Data layouts and figures: docs/harmonizer.md.
"""

import contextlib
import functools
import io
import json
import math
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import asdict, dataclass
from fractions import Fraction
from pathlib import Path
from typing import Any, Literal, TypeVar

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

import configurator
import data
import models
from configurator import Beta, Count, Share, UserError
from data import STOP_SIGNALS, ignore_signals, say, start_records
from models import FILTERS

TASK = "harmonizer"
BEST_METRIC = "fmse"  # chooses best.pt
HIGHER_IS_BETTER = False


@dataclass
class Config:
    # Method
    model: Literal["seam", "resnet18"] = "seam"  # seam: small, no download; resnet18: pretrained, cascade regressor
    width: Count = 64  # of the seam model
    weights: str = "timm/resnet18.a1_in1k"  # for resnet18: a hub name or a .safetensors file; empty: random
    size: Count = 128  # the model sees a size x size copy
    enhancer: bool = False  # correct the whole frame: no mask, no temperature
    loss: Literal["fmse", "dynamic"] = "fmse"  # dynamic: the published loss over the six stages
    loss_stride: Count = 4  # the filters act pixel by pixel, so a loss on every n-th row and column will do
    real_share: Share = 0.125  # of each batch: the data's own composites, if it has any
    transfer_share: Share = 0.8  # of synthetic composites: another object's colours; the rest: the filters
    invented_share: Share = 0.25  # of synthetic composites: an invented mask, even if the photo has one
    pasted_share: Share = 0.35  # of samples: the background is shifted, so that nothing continues across the edge
    jitter: Share = 0.2  # strength of the colour change to a whole training pair
    eval_size: int = 256  # score at this size; 0: at full size
    # Data and training
    data: str = ""  # a folder; empty: built-in data
    val_data: str = ""  # empty: the validation split of data, or a stable tenth of it
    max_samples: int = 0  # train on a stable subset of this size; 0: all
    init_from: str = ""  # start from this checkpoint's weights, with a fresh optimiser
    max_steps: Count = 1500  # length of the schedule
    batch_size: Count = 32  # global: split over ranks and micro-steps
    grad_accum: Count = 1  # micro-steps in a step
    lr: float = 3e-3  # peak learning rate
    betas: tuple[Beta, Beta] = (0.9, 0.99)  # of AdamW
    schedule: Literal["cosine", "step"] = "cosine"  # step: x0.1 after 25/60 and 50/60 of the run
    warmup_steps: int = 50  # linear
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
    eval_every: int = 1000  # steps; 0: only at the end
    save_every: int = 500  # steps; 0: only with an evaluation or a stop
    keep_every: int = 0  # steps between numbered checkpoints; 0: none
    input: str = ""  # predict: an image, a video, or a folder of them
    output: str = ""  # the folder that predict, or eval, writes to
    mask: str = ""  # predict: a file, or a folder matched by stem; a video takes one image or a mask video
    arguments: str = ""  # predict: apply this edited JSON (or a folder of them) in place of the model's answer
    cube: bool = False  # predict: for an image, also write a 33x33x33 look-up table
    smoothing: float = 1.0  # predict: seconds over which a video's arguments are smoothed; 0: none


# These settings may change when a run resumes. Every other one is part of the run's name.
OPERATIONAL = {*data.OPERATIONAL, "mask", "arguments", "cube", "smoothing"}

# ---- Method

SYNTHESIS_RANGES = (0.3, 0.5, 0.5, 0.6, 0.4, 0.4)  # of each filter's argument
LARGEST_ARGUMENT = 0.95  # the gains are unbounded at 1
MASK_VARIANTS = 16  # invented masks for each photo
DONOR_SIZE = 32  # pixels across: enough for a mean and a deviation
RGB_TO_YCBCR = np.array([[0.299, 0.587, 0.114], [-0.169, -0.331, 0.5], [0.5, -0.419, -0.081]])

Batch = dict[str, Tensor]
TrainSet = tuple[list[data.Photo], list[data.Photo]]  # all photos, and those that come with a composite


def build_model(cfg: Config, facts: dict, pretrained: bool) -> nn.Module:
    if cfg.model == "seam":
        return models.SeamNet(len(FILTERS), cfg.width)
    return models.CascadeNet(len(FILTERS), cfg.weights if pretrained else "")


def predict_arguments(model: nn.Module, image: Tensor, mask: Tensor, cfg: Config) -> Tensor:
    """The filters' arguments [B, 6] for composites [B, 3, size, size] and their masks."""
    arguments = LARGEST_ARGUMENT * model(image, mask).float().tanh()
    if cfg.enhancer:
        arguments = F.pad(arguments[:, 1:], (1, 0))  # the temperature is 0
    return arguments


def load_data(cfg: Config) -> tuple[TrainSet, list[data.Photo], dict]:
    """The training set, the validation items, and facts about the data that the model needs."""
    photos, val = data.load_splits(data.find_photos, cfg)
    composites = [photo for photo in photos if photo.composite]
    if cfg.mode == "train" and cfg.real_share == 1 and not composites:
        raise UserError(f"{cfg.data or 'the built-in data'}: has no composites, which --real_share=1 needs")
    return (photos, composites), val, {}


@data.cached
def small_photo(photo: data.Photo, size: int) -> tuple:
    """The real image, its mask and its composite at size x size. None for what the photo lacks."""
    return tuple(None if part is None else data.resize(part, size, size) for part in data.read_photo(photo))


@data.cached
def invented_mask(photo: data.Photo, size: int, variant: int) -> np.ndarray:
    real, _, _ = small_photo(photo, size)
    return data.invent_mask(real, np.random.default_rng(variant))


def draw_change(rng: np.random.Generator, cfg: Config) -> dict:
    """The random numbers from which `synthesize` makes one composite."""
    arguments = rng.uniform(-1, 1, len(FILTERS)) * SYNTHESIS_RANGES
    if cfg.enhancer:
        arguments[0] = 0  # the temperature
    return {
        "arguments": arguments.astype(np.float32),
        "transfer": rng.random() < cfg.transfer_share,
        "in_ycbcr": rng.random() < 0.4,
        "limit": np.float32(rng.uniform(0.03, 0.25)),  # on the root mean square change that a transfer makes
    }


def make_sample(train_set: TrainSet, cfg: Config, step: int, position: int, rng: np.random.Generator) -> dict:
    """Small uint8 pictures and random numbers. The composite is made from them later, in batch on the device."""
    photos, composites = train_set
    is_real = bool(composites) and position < math.ceil(cfg.real_share * cfg.batch_size)
    pool = composites if is_real else photos
    photo = pool[rng.integers(len(pool))]
    real, mask, composite = small_photo(photo, cfg.size)
    if cfg.enhancer:
        mask = data.whole_mask(real)
    elif not is_real and (mask is None or rng.random() < cfg.invented_share):
        mask = invented_mask(photo, cfg.size, int(rng.integers(MASK_VARIANTS)))

    # The donor is the object whose colours a transfer takes.
    donor, donor_mask, _ = small_photo(photos[rng.integers(len(photos))], cfg.size)
    if donor_mask is None:
        donor_mask = mask
    stride = max(cfg.size // DONOR_SIZE, 1)

    change = draw_change(rng, cfg)
    pasted = not is_real and rng.random() < cfg.pasted_share
    flips = rng.random(3) < 0.5  # upside down, mirrored, transposed
    log_gain = rng.normal(0, 1) + rng.normal(0, 0.25, 3)  # exposure, and a little white balance
    return change | {
        "real": real,
        "mask": mask[..., None],
        "composite": composite if is_real else real,
        "is_real": is_real,
        "donor": donor[::stride, ::stride],
        "donor_mask": donor_mask[::stride, ::stride, None],
        "pasted": pasted,
        "flips": flips,
        "gain": np.exp(cfg.jitter * log_gain).astype(np.float32),
    }


def choose(flags: Tensor, if_true: Tensor, if_false: Tensor) -> Tensor:
    """For each sample, by flags [B], one of two images [B, C, H, W]."""
    return torch.where(flags[:, None, None, None], if_true, if_false)


def masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    """[B, C, H, W] to [B, C, 1, 1]."""
    total = (values * mask).sum((2, 3), keepdim=True)
    area = mask.sum((2, 3), keepdim=True)
    return total / (area + 1e-6)


def augment(batch: Batch, cfg: Config) -> tuple[Tensor, Tensor, Tensor]:
    """The real image, the data's own composite and the mask as floats [B, C, size, size], all changed alike."""
    layers = torch.cat([batch[key].permute(0, 3, 1, 2) for key in ("real", "composite", "mask")], 1).contiguous()
    upside_down, mirrored, transposed = batch["flips"].T
    layers = choose(upside_down, layers.flip(2), layers)
    layers = choose(mirrored, layers.flip(3), layers)
    layers = choose(transposed, layers.mT, layers)
    real, given, mask = (layers / 255).split(3, 1)

    # Nothing continues across the edge of a real cut-out, so shift some backgrounds by half the frame.
    shifted = layers.roll((cfg.size // 2, cfg.size // 2), (2, 3))
    shifted_real, _, shifted_mask = shifted.split(3, 1)
    replaced = batch["pasted"][:, None, None, None] & (shifted_mask == 0)  # no second copy of the object
    real = real.lerp(shifted_real / 255, replaced * (1 - mask))

    gain = batch["gain"][..., None, None]  # [B, 3, 1, 1]
    return (real * gain).clamp(max=1), (given * gain).clamp(max=1), mask


def colour_moments(image: Tensor, mask: Tensor, basis: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and the deviation [B, 3, 1] of the colours under a mask, along the axes of basis [B, 3, 3]."""
    channels = (basis @ image.flatten(2)).view_as(image)
    mean = masked_mean(channels, mask)
    variance = masked_mean((channels - mean) ** 2, mask)
    return mean[..., 0], (variance[..., 0] + 1e-4).sqrt()


def transfer_colours(real: Tensor, mask: Tensor, batch: Batch) -> Tensor:
    """Give the foreground the mean and deviation of the donor's, channel by channel, in RGB or YCbCr."""
    in_ycbcr = batch["in_ycbcr"][:, None, None]
    identity = models.constant(np.eye(3), real)
    into = torch.where(in_ycbcr, models.constant(RGB_TO_YCBCR, real), identity)  # [B, 3, 3]
    back = torch.where(in_ycbcr, models.constant(np.linalg.inv(RGB_TO_YCBCR), real), identity)

    some = np.s_[..., ::2, ::2]  # statistics need only a quarter of the pixels
    mean, spread = colour_moments(real[some], mask[some], into)
    donor = models.to_float(batch["donor"])
    new_mean, new_spread = colour_moments(donor, models.to_float(batch["donor_mask"]), into)
    gain = (new_spread / spread).clamp(0.4, 2.5)
    matrix = back @ ((gain - 1) * into)  # [B, 3, 3]
    offset = back @ (new_mean - gain * mean)  # [B, 3, 1]
    change = (matrix @ real.flatten(2) + offset).view_as(real)

    size = masked_mean(change[some] ** 2, mask[some]).mean(1, keepdim=True).sqrt()  # [B, 1, 1, 1]
    share = (batch["limit"].view_as(size) / (size + 1e-6)).clamp(max=1)
    return (real + change * share).clamp(0, 1)


@models.full_precision
def synthesize(real: Tensor, mask: Tensor, batch: Batch) -> tuple[Tensor, list[Tensor]]:
    """A composite, and the whole-frame target of each filter: the same filters, run from last to first."""
    *targets, filtered = models.filter_stages(real, batch["arguments"], FILTERS[::-1])
    changed = choose(batch["transfer"], transfer_colours(real, mask, batch), filtered)
    return torch.lerp(real, changed, mask), targets[::-1]


def criterion(difference: Tensor, mask: Tensor) -> Tensor:
    """The published loss of one stage, per sample."""
    smooth_l1 = (difference**2 + 1e-6).sqrt()
    return masked_mean(smooth_l1 + 10 * difference**2, mask).sum((1, 2, 3))


def dynamic_loss(stage_losses: Tensor) -> Tensor:
    """[6, B] to [B]: each stage answers for the error that it added. The value is always 1; the gradient counts."""
    rises = (stage_losses[1:] - stage_losses[:-1].detach()).relu()
    added = torch.cat([stage_losses[:1], rises]).sum(0)
    return added / (added.detach() + 1e-9)


class Objective(nn.Module):
    """A batch to its named loss terms. Every pass of a step is inside this one forward, as DDP needs."""

    def __init__(self, model: nn.Module, cfg: Config) -> None:
        super().__init__()
        self.model = model
        self.cfg = cfg

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        cfg = self.cfg
        real, given, mask = augment(batch, cfg)
        synthetic, targets = synthesize(real, mask, batch)
        composite = choose(batch["is_real"], given, synthetic)
        arguments = predict_arguments(self.model, composite, mask, cfg)

        # The error after each filter, on every n-th row and column.
        some = np.s_[..., :: cfg.loss_stride, :: cfg.loss_stride]
        composite = composite[some].contiguous()
        real = real[some]
        mask = mask[some].contiguous()
        errors = []
        for stage, target in zip(models.filter_stages(composite, arguments)[1:], targets):
            errors.append(torch.lerp(composite, stage, mask) - torch.lerp(real, target[some], mask))
        stage_losses = torch.stack([criterion(error, mask) for error in errors])  # [6, B]
        fmse = masked_mean(errors[-1] ** 2, mask).mean((1, 2, 3))  # [B]

        staged = ~(batch["is_real"] | batch["transfer"])  # the other composites have a last target only
        if cfg.loss == "dynamic":
            loss = torch.where(staged, dynamic_loss(stage_losses), 10 * stage_losses[-1])
        else:
            loss = 100 * fmse

        terms = {"loss": loss.mean(), "fmse": 255**2 * fmse.mean()}
        for name, stage_loss in zip(FILTERS, stage_losses):
            terms[name] = (stage_loss * staged).sum() / staged.sum().clamp(min=1)
        return terms


def build_optimizer(model: nn.Module, cfg: Config) -> torch.optim.Optimizer:
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return torch.optim.AdamW(trainable, cfg.lr, cfg.betas, weight_decay=cfg.weight_decay, fused=True)


def schedule(step: int, cfg: Config, history: list[dict]) -> dict[str, float]:
    """The optimiser's settings at a step. `history` holds the evaluations so far."""
    progress = step / cfg.max_steps
    if cfg.schedule == "step":
        drops = sum(progress >= epoch / 60 for epoch in (25, 50))  # of the published 60 epochs
        decay = 0.1**drops
    else:
        decay = (1 + math.cos(math.pi * progress)) / 2
    warmup = min((step + 1) / (cfg.warmup_steps + 1), 1)
    return {"lr": cfg.lr * decay * warmup}


# ---- Evaluate

PREVIEW_SIZE = 128  # pixels


def ssim(first: Tensor, second: Tensor) -> float:
    """Of two planes [1, H, W] in 0..255, with scikit-image's 7x7 uniform window."""
    window = min(7, *first.shape[1:])
    moments = torch.cat([first, second, first * first, second * second, first * second])
    moments = F.avg_pool2d(moments, (window, 1), 1)
    a, b, aa, bb, ab = F.avg_pool2d(moments, (1, window), 1)  # local means
    c1 = (0.01 * 255) ** 2
    c2 = (0.03 * 255) ** 2
    unbiased = 49 / 48  # the sample covariance of 49 pixels
    luminance = (2 * a * b + c1) / (a * a + b * b + c1)
    covariance = ab - a * b
    variances = aa + bb - a * a - b * b
    structure = (2 * unbiased * covariance + c2) / (unbiased * variances + c2)
    return (luminance * structure).mean().item()


def compare(image: np.ndarray, real: np.ndarray, mask: np.ndarray, device: torch.device) -> dict[str, float]:
    """The metrics of one image, in 8-bit levels. fMSE is the squared error of the foreground alone."""
    squared = torch.zeros((), device=device)
    similarity = 0.0
    for channel in range(3):  # one at a time, to spare memory
        first = torch.tensor(image[None, ..., channel], device=device).float()
        second = torch.tensor(real[None, ..., channel], device=device).float()
        squared = squared + (first - second)[0] ** 2 / 3  # [H, W]
        similarity += ssim(first, second) / 3
    inside = torch.tensor(mask > 127, device=device)
    mse = squared.mean().item()
    fmse = (squared[inside].sum() / inside.sum().clamp(min=1)).item()
    psnr = 10 * math.log10(255**2 / max(mse, 1e-4))
    return {"mse": mse, "fmse": fmse, "psnr": psnr, "ssim": similarity}


def image_arguments(model: nn.Module, image: np.ndarray, mask: np.ndarray, cfg: Config, device: torch.device) -> Tensor:
    """The arguments [1, 6] for an image of any size."""
    if not mask.any():
        return torch.zeros(1, len(FILTERS), device=device)
    small_image = models.to_tensor(data.resize(image, cfg.size, cfg.size), device)
    small_mask = models.to_tensor(data.resize(mask, cfg.size, cfg.size)[..., None], device)
    return predict_arguments(model, small_image, small_mask, cfg)


def preview_row(composite: np.ndarray, real: np.ndarray, mask: np.ndarray, arguments: Tensor) -> list[np.ndarray]:
    """The mask, the composite, the result of each filter, and the truth."""
    before = models.to_tensor(data.resize(composite, PREVIEW_SIZE, PREVIEW_SIZE), arguments.device)
    alpha = models.to_tensor(data.resize(mask, PREVIEW_SIZE, PREVIEW_SIZE)[..., None], arguments.device)
    stages = [models.to_image(before.lerp(stage, alpha)) for stage in models.filter_stages(before, arguments)]
    return [models.to_image(alpha), *stages, data.resize(real, PREVIEW_SIZE, PREVIEW_SIZE)]


def score(model: nn.Module, photo: data.Photo, index: int, cfg: Config, device: torch.device) -> tuple[dict, list]:
    """The scores of one validation item, and its row of the preview."""
    rng = np.random.default_rng(index)  # validation composites are the same in every run
    real, mask, composite = data.read_photo(photo)
    if cfg.enhancer:
        mask = data.whole_mask(real)
    elif mask is None:
        mask = data.invent_mask(real, rng)
    if composite is None:
        change = draw_change(rng, cfg)["arguments"]
        composite = models.harmonize(real, mask, torch.tensor(change[None], device=device))

    arguments = image_arguments(model, composite, mask, cfg, device)  # from the full-size composite
    if cfg.eval_size:
        real = data.resize(real, cfg.eval_size, cfg.eval_size)
        composite = data.resize(composite, cfg.eval_size, cfg.eval_size)
        mask = data.resize(mask, cfg.eval_size, cfg.eval_size, nearest=True)
    result = models.harmonize(composite, mask, arguments)
    if cfg.mode == "eval" and cfg.output:
        data.write_image(Path(cfg.output, f"{photo.name}.png"), result)

    row = compare(result, real, mask, device)
    for key, value in compare(composite, real, mask, device).items():
        row[f"baseline_{key}"] = value
    row["val_loss"] = 100 * row["fmse"] / 255**2
    return row, preview_row(composite, real, mask, arguments)


def summarize(rows: list[dict], facts: dict) -> dict[str, float]:
    return {key: float(np.mean([row[key] for row in rows])) for key in rows[0]}


# ---- Predict


def with_arguments(
    model: nn.Module, frames: Iterator, edited: Path | None, cfg: Config, device: torch.device
) -> Iterator[tuple[Fraction, np.ndarray, np.ndarray, Tensor]]:
    """Each (time, image, mask) with its arguments: the edited file's, or the model's, smoothed over time."""
    arguments = torch.zeros(1, len(FILTERS), device=device)
    if edited:
        arguments = torch.tensor([data.read_arguments(edited, FILTERS)], device=device)
    then = -math.inf  # seconds: when the model last answered
    for now, image, mask in frames:
        if not edited and mask.any():
            memory = math.exp((then - now) / cfg.smoothing) if cfg.smoothing else 0
            arguments = image_arguments(model, image, mask, cfg, device).lerp(arguments, memory)
            then = now
        yield now, image, mask, arguments


def harmonize_video(path: Path, result: Path, frames: Iterator) -> list[Tensor]:
    """Write what `with_arguments` gives as a video like `path`. Returns the arguments of every frame."""
    applied = []

    def harmonized() -> Iterator[tuple[Fraction, np.ndarray]]:
        for now, image, mask, arguments in frames:
            applied.append(arguments)
            yield now, models.harmonize(image, mask, arguments)

    data.write_video(result, harmonized(), data.video_rate(path), like=path)
    return applied


def predict_file(model: nn.Module, cfg: Config, device: torch.device, job: data.Job) -> None:
    path = job.inputs["image"]
    frames = data.read_masked(path, job.inputs.get("mask"))
    frames_and_arguments = with_arguments(model, frames, job.inputs.get("arguments"), cfg, device)
    if data.is_video(path):
        applied = harmonize_video(path, job.outputs["result"], frames_and_arguments)
    else:
        _, image, mask, arguments = next(frames_and_arguments)
        applied = [arguments]
        data.write_image(job.outputs["result"], models.harmonize(image, mask, arguments))
        if "cube" in job.outputs:
            data.write_cube(job.outputs["cube"], models.colour_cube(image, arguments))
    if "arguments" in job.outputs:
        data.write_arguments(job.outputs["arguments"], FILTERS, [row[0].tolist() for row in applied])


def predict(model: nn.Module, cfg: Config, facts: dict, device: torch.device) -> None:
    mask = None if cfg.enhancer and not cfg.mask else cfg.mask
    jobs = data.harmonizer_jobs(cfg.input, mask, cfg.arguments, Path(cfg.output), cfg.cube)
    predict_all(jobs, functools.partial(predict_file, model, cfg, device))


# ---- Train: from here on, the five scripts are the same

RANK = int(os.environ.get("RANK", 0))  # torchrun sets these two
WORLD = int(os.environ.get("WORLD_SIZE", 1))
RUNS = Path("out", Path(__file__).stem)
SETTINGS = list(asdict(Config()))
IDENTITY = [name for name in SETTINGS if name not in OPERATIONAL]  # the settings that make a run what it is
STOP = threading.Event()  # set by a signal: finish the step, save and leave
PATIENCE = 25  # steps in a row without a finite loss and gradient, before the run gives up
T = TypeVar("T")


def train(cfg: Config, device: torch.device) -> dict:
    """Train to cfg.max_steps, or until told to stop. Returns the last scores."""
    deadline = time.monotonic() + 60 * (cfg.max_minutes or math.inf)
    if cfg.batch_size % (WORLD * cfg.grad_accum):
        raise UserError(f"batch_size={cfg.batch_size} does not split into {WORLD} ranks x {cfg.grad_accum} grad_accum")

    # The run's folder. `state` is its last checkpoint, or empty if the run is new.
    sources = data.read_sources(__file__, models.__file__, data.__file__, configurator.__file__)
    out, state = open_run(cfg, sources)
    step = state.get("step", 0)
    skipped = state.get("skipped", 0)
    history = state.get("history", [])  # one row for each evaluation

    # Data and model.
    train_set, val_items, facts = load_data(cfg)
    facts = state.get("facts", data.plain(facts))
    torch.manual_seed(cfg.seed)
    model = build_model(cfg, facts, pretrained=not (state or cfg.init_from))
    if state:
        load_weights(model, state["model"], out)
    elif cfg.init_from:
        load_weights(model, read_checkpoint(Path(cfg.init_from))["model"], cfg.init_from, may_add=True)

    # DDP and compile wrap the objective, so `model` stays the bare network that is scored and saved.
    if device.type == "cuda" and WORLD > 1:
        model = nn.SyncBatchNorm.convert_sync_batchnorm(model)
    objective: nn.Module = Objective(model, cfg).to(device)
    models.refuse_stray_parameters(objective, model)
    if WORLD > 1:
        objective = distribute(objective, device)
    forward = torch.compile(objective) if cfg.compile else objective

    # Precision. Only float16 needs the scaler; otherwise it does nothing.
    dtype = choose_dtype(cfg, device)
    scaler = torch.amp.GradScaler(device.type, enabled=dtype == torch.float16)

    # Optimiser. Each group follows the schedule at its own multiple of cfg.lr, unless it has "fixed_lr".
    optimizer = build_optimizer(model, cfg)
    multiples = {}
    for i, group in enumerate(optimizer.param_groups):
        if not group.get("fixed_lr"):
            multiples[i] = group["lr"] / (cfg.lr or 1)
    if state:
        optimizer.load_state_dict(state["optimizer"])
        scaler.load_state_dict(state["scaler"] or scaler.state_dict())
    size = sum(parameter.numel() for parameter in model.parameters())
    say(f"{out}: {size:,} parameters, {WORLD} rank(s), {device.type}, {dtype}")

    def save(name: str) -> None:
        if RANK > 0:
            return
        checkpoint = {
            "format": 1,
            "task": TASK,
            "step": step,
            "config": asdict(cfg),
            "facts": facts,
            "model": model.state_dict(),
            "optimizer": optimizer.state_dict(),
            "scaler": scaler.state_dict(),
            "best": best_row(history).get(BEST_METRIC),
            "history": history,
            "skipped": skipped,
            "log_bytes": data.log_length(out),
        }
        write_checkpoint(checkpoint, [out / name])

    for number in STOP_SIGNALS:
        signal.signal(number, lambda *_: STOP.set())
    if not state:
        gather(save, "last.pt")  # claims the folder
    writer = start_records(out, cfg, sources, step, state.get("log_bytes", 0)) if RANK == 0 else None
    log = data.RunLog(out, writer, cfg.batch_size)
    batches = load_batches(train_set, cfg, step, device)
    bar = data.progress(total=cfg.max_steps, initial=step)
    last_finite_step = step
    stopping = False

    with contextlib.closing(batches), contextlib.closing(log), bar, contextlib.suppress(KeyboardInterrupt):
        while not stopping:
            # Evaluate, unless the checkpoint that we resumed from already has this step's scores.
            scored = history and history[-1]["step"] == step
            if due(step, cfg.eval_every, cfg) and not scored:
                with log.paused():
                    metrics, preview = evaluate(model, val_items, cfg, facts, device)
                history.append({"step": step} | metrics)
                log.write("val", step, metrics, preview)
                if best_row(history) is history[-1]:
                    gather(save, "best.pt")
                gather(save, "last.pt")
                say(f"step {step}: {BEST_METRIC} {metrics[BEST_METRIC]:.4g}")
            if step == cfg.max_steps:
                return history[-1]

            # This step's data, seed and learning rate. All three follow from `step`, so a resume is exact.
            micro_batches = [next(batches) for _ in range(cfg.grad_accum)]
            began = time.monotonic()
            torch.manual_seed(hash((cfg.seed, step, RANK)) % 2**32)  # for dropout
            settings = schedule(step, cfg, history)
            for i, multiple in multiples.items():
                optimizer.param_groups[i].update(settings, lr=settings["lr"] * multiple)

            # Forward and backward.
            totals: dict[str, Tensor] = {}
            for batch in micro_batches:
                if isinstance(objective, nn.parallel.DistributedDataParallel):
                    objective.require_backward_grad_sync = batch is micro_batches[-1]  # average once a step
                with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
                    terms = forward(batch)
                scaler.scale(terms["loss"] / cfg.grad_accum).backward()
                for name, term in terms.items():
                    totals[name] = totals.get(name, 0) + term.detach().float() / cfg.grad_accum
            scaler.unscale_(optimizer)
            totals["grad_norm"] = nn.utils.clip_grad_norm_(model.parameters(), cfg.grad_clip or math.inf)

            # The ranks agree on the figures and on whether to stop. This is the step's one wait for the device.
            wants_to_stop = STOP.is_set() or time.monotonic() > deadline
            totals["stop"] = torch.full((), float(wants_to_stop), device=device)
            figures = mean_over_ranks(totals)
            stopping = figures.pop("stop") > 0

            # Update the weights, or skip the step on every rank if any of them met a NaN.
            step += 1
            if math.isfinite(sum(figures.values())):
                optimizer.step()
                last_finite_step = step
            else:
                for buffer in model.buffers():
                    buffer.nan_to_num_(0, 0, 0)  # BatchNorm's statistics would never recover
                skipped += 1
                if step - last_finite_step == PATIENCE or skipped == cfg.max_steps:
                    raise UserError(f"no finite loss and gradient since step {last_finite_step}; try a lower --lr")
            scaler.update()
            optimizer.zero_grad()

            # Log.
            bar.update()
            log.add(figures, began)
            if due(step, cfg.log_every, cfg) and (means := log.means()):
                log.write("train", step, means | {"lr": optimizer.param_groups[0]["lr"], "skipped": skipped})
                bar.set_postfix(loss=means["loss"], refresh=False)

            # Save. An evaluation may fail, so a save also comes before each.
            keep = cfg.keep_every and step % cfg.keep_every == 0
            if keep:
                gather(save, f"step_{step:07}.pt")
            if keep or stopping or due(step, cfg.save_every, cfg) or due(step, cfg.eval_every, cfg):
                gather(save, "last.pt")
    say(f"stopped at step {step}; the same command resumes")
    return {"step": step, "stopped": True}


def due(step: int, every: int, cfg: Config) -> bool:
    """True every so many steps (0: never), and at the last one."""
    return step == cfg.max_steps or (step > 0 and every > 0 and step % every == 0)


def best_row(history: list[dict]) -> dict:
    choose = max if HIGHER_IS_BETTER else min
    return choose(history, key=lambda row: row[BEST_METRIC], default={})


# ---- Evaluation and prediction, shared out among the ranks


def evaluate(model: nn.Module, items: list, cfg: Config, facts: dict, device: torch.device) -> tuple[dict, np.ndarray]:
    """The metrics of the validation items, and a preview."""
    if cfg.debug:
        items = items[:8]
    if WORLD > 1:
        for buffer in model.buffers():
            dist.broadcast(buffer, 0)  # score the BatchNorm statistics that are saved
    model.eval()
    shares = gather(score_share, model, items, cfg, device)
    model.train()

    scored = data.interleave(shares)  # back in the order of the items
    rows = [row for row, _ in scored]
    pictures = [picture for _, picture in scored if picture is not None]
    if cfg.mode == "eval" and cfg.output and RANK == 0:
        data.write_scores(Path(cfg.output), items, rows)
    return data.plain(summarize(rows, facts)), data.stack_rows(pictures)


@torch.no_grad()
def score_share(model: Any, items: list, cfg: Config, device: torch.device) -> list[tuple]:
    """Scores and preview rows of every WORLD-th item. Nothing is padded, so each item counts once."""
    preview_every = math.ceil(len(items) / 6)  # the preview has six rows
    share = []
    for i in data.progress(range(RANK, len(items), WORLD), desc="eval", leave=False):
        if STOP.is_set():
            raise KeyboardInterrupt
        row, pictures = score(model, items[i], i, cfg, device)
        share.append((row, data.picture_row(pictures) if i % preview_every == 0 else None))
    return share


def predict_all(
    jobs: list[data.Job],
    work: Callable[[data.Job], T],
    finish: Callable[[list[T]], None] | None = None,
    summaries: Sequence[Path] = (),
) -> None:
    """Do each job on one of the ranks. `finish` then gets the results, and writes the `summaries`."""
    gather(data.prepare_outputs, jobs, summaries)
    outcomes = data.interleave(gather(data.attempt_each, jobs[RANK::WORLD], work))
    results = [outcome for outcome in outcomes if not isinstance(outcome, data.BadFile)]
    if finish and results and RANK == 0:
        finish(results)
    data.report_bad_files(outcomes)


# ---- Devices and ranks


def set_up_device(cfg: Config) -> torch.device:
    """Choose this rank's device, and join the other ranks."""
    gpus = torch.cuda.device_count()
    ranks = int(os.environ.get("LOCAL_WORLD_SIZE", 1))  # on this machine
    device = torch.device("cpu")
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
    data.keep_freed_memory()
    if WORLD > 1:
        store, _, _ = next(dist.rendezvous("env://"))
        store = dist.PrefixStore(os.environ.get("TORCHELASTIC_RESTART_COUNT", "0"), store)  # no stale addresses
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo", store=store, rank=RANK, world_size=WORLD)
    return device


def choose_dtype(cfg: Config, device: torch.device) -> torch.dtype:
    if cfg.dtype != "auto":
        return getattr(torch, cfg.dtype)
    if device.type == "cpu":
        return torch.float32
    return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16


def distribute(objective: nn.Module, device: torch.device) -> nn.Module:
    """Wrap the objective so that its backward pass averages the gradients over the ranks."""
    wrapped = nn.parallel.DistributedDataParallel(objective, gradient_as_bucket_view=True)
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


def gather(work: Callable[..., T], *args: object) -> list[T]:
    """What work(*args) returns on each rank. One rank's failure is raised on all, so that none is left waiting."""
    outcomes: list = [None] * WORLD
    try:
        outcomes[RANK] = work(*args)
    except (UserError, OSError, KeyboardInterrupt) as error:
        outcomes[RANK] = error
    if WORLD > 1:
        dist.all_gather_object(outcomes, outcomes[RANK])
    for outcome in outcomes:
        if isinstance(outcome, BaseException):
            raise outcome
    return outcomes


# ---- Batches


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
    first_sample = first_step * cfg.batch_size + RANK * size
    starts = range(first_sample, cfg.max_steps * cfg.batch_size, WORLD * size)
    loader = DataLoader(
        Samples(train_set, cfg),
        batch_sampler=(list(range(start, start + size)) for start in starts),
        num_workers=cfg.num_workers,
        pin_memory=device.type == "cuda",
        worker_init_fn=ignore_signals,  # the rank must outlive a signal to save, and so must its loader
    )
    batches = iter(loader)
    try:
        for batch in batches:
            for key, value in batch.items():
                if isinstance(value, Tensor):
                    batch[key] = value.to(device, non_blocking=True)
            yield batch
    finally:
        if hasattr(batches, "_shutdown_workers"):
            batches._shutdown_workers()  # they ignore SIGTERM, so an exit would wait for them for ever


# ---- Checkpoints


def open_run(cfg: Config, sources: dict[str, bytes]) -> tuple[Path, dict]:
    """The run's folder, and its last checkpoint if it has one."""
    out = data.run_folder(RUNS, cfg, IDENTITY, sources)
    state = {}
    if (out / "last.pt").exists():
        state = read_checkpoint(out / "last.pt")
        data.check_same_run(out, cfg, IDENTITY, state)
        say(f"resuming from step {state['step']}" + (", not from init_from" if cfg.init_from else ""))
    steps_seen = gather(state.get, "step")
    if len(set(steps_seen)) > 1:
        raise UserError(f"{out}: the ranks see different checkpoints; out_dir must be on a shared file system")
    return out, state


def read_checkpoint(path: Path) -> dict:
    try:
        data.check_zip(path)  # torch.load does not look at the checksums
        state = torch.load(path, map_location="cpu", weights_only=True)
        task = state["task"]
        version = state["format"]
    except Exception as error:  # unpickling raises many kinds
        cause = getattr(error, "strerror", None) or "it is damaged, or no checkpoint"
        raise UserError(f"{path}: cannot be loaded ({cause})") from error
    if (task, version) != (TASK, 1):
        raise UserError(f"{path}: a {task} checkpoint of format {version}; this script reads {TASK}, format 1")
    return state


def write_checkpoint(state: dict, paths: list[Path]) -> None:
    content = io.BytesIO()  # torch.save would report a full disk obscurely
    torch.save(state, content)
    for path in paths:
        data.write_bytes(path, content.getvalue())  # under a temporary name, synced, then renamed


def load_weights(model: nn.Module, weights: dict, path: Path | str, may_add: bool = False) -> None:
    """With `may_add`, tensors that the checkpoint lacks keep their first values."""
    own = model.state_dict()
    misfits = [key for key in weights if key not in own or own[key].shape != weights[key].shape]
    added = [key for key in own if key not in weights]
    if misfits or (added and not may_add):
        raise UserError(f"{path}: does not fit the model that these settings build, at {(misfits + added)[0]}")
    model.load_state_dict(own | weights)
    if added:
        say(f"{len(added)} tensors are not in {path} and start fresh: {added[0]}, ...")


# ---- Command line


def eval_or_predict(given: dict, device: torch.device) -> dict | None:
    path = data.choose_checkpoint(RUNS, Config(**given))
    state = read_checkpoint(path)
    say(f"using {path}, step {state['step']}")
    cfg = Config(**data.inherit_settings(state["config"], given, IDENTITY))
    model = build_model(cfg, state["facts"], pretrained=False).to(device).eval()
    load_weights(model, state["model"], path)

    if cfg.mode == "eval":
        data.protect_folders([cfg.data, cfg.val_data], cfg.output)
        _, items, _ = load_data(cfg)
        say(f"scoring {len(items)} validation items" + ("" if cfg.val_data else "; --val_data scores a whole folder"))
        metrics, _ = evaluate(model, items, cfg, state["facts"], device)
        return {"step": state["step"]} | metrics

    if not cfg.output:
        raise UserError("predict needs --output=FOLDER")
    with torch.no_grad():
        predict(model, cfg, state["facts"], device)
    say(f"wrote {cfg.output}")
    return None


def main() -> None:
    with data.plain_errors() as errors:  # Ctrl-C, a bad file or a lost rank: one line and no traceback
        given = configurator.parse(Config, sys.argv[1:])
        cfg = Config(**given)
        errors.debug = cfg.debug
        device = set_up_device(cfg)
        torch.set_anomaly_enabled(cfg.debug)
        result = train(cfg, device) if cfg.mode == "train" else eval_or_predict(given, device)
        if result and RANK == 0:
            print(json.dumps(result))
        if WORLD > 1:
            dist.barrier()  # gloo's threads abort the process if they still hold tensors when Python exits
    if WORLD > 1:
        dist.destroy_process_group()  # not after an error: NCCL would wait for the other ranks


if __name__ == "__main__":
    main()
