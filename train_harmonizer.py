"""Image harmonization: match a pasted object to its background with readable colour filters.

The paper (Ke et al., "Harmonizer", ECCV 2022): EfficientNet-B0 reads a small copy and gives six filters' arguments.

    python train_harmonizer.py config/harmonizer_paper_cpu.py --data=objects  # cut down to a CPU
    python train_harmonizer.py config/harmonizer_iharmony4.py --data=iHarmony4

Ours, the default: a small network reads a survey, which is 784 colours sampled from the object and 784 from the
background. Training gives the two sides different simulated cameras, and the network learns to undo that.

    python train_harmonizer.py                                          # built-in scenes
    python train_harmonizer.py config/harmonizer_cpu.py --data=objects  # photos with exact masks
    torchrun --nproc_per_node=4 train_harmonizer.py --lr=3e-4
    python train_harmonizer.py --mode=predict --ckpt=pretrained --input=composite.jpg --mask=mask.png --output=result
    python train_harmonizer.py --mode=predict --ckpt=pretrained --input=cutout.png --background=room.jpg --output=result

Data layouts and outputs: docs/harmonizer.md.
"""

import contextlib
import datetime
import functools
import io
import math
import os
import sys
import time
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
import torch.distributed as dist
from filelock import FileLock
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel as DDP

import configurator
import data
import migrate
import models
from configurator import Amount, Beta, Count, Share, UserError, Whole
from data import save_scores

TASK = "harmonizer"
BEST_METRIC = "fmse"  # the foreground's mean squared error; it chooses best.pt
HIGHER_IS_BETTER = False


@dataclass
class Config:
    # Both methods
    model: Literal["survey", "dino", "efficientnet", "enhancer"] = "survey"  # two of ours, and two of the paper's
    weights: str = "auto"  # of a pretrained backbone: a hub name or a .safetensors file; empty: random
    size: Count = 128  # the model sees a size x size copy
    loss: Literal["root", "fmse", "dynamic", "last"] = "root"  # root: sqrt(fMSE); dynamic, last: the paper's
    real_share: Share = 0.125  # the fraction of each batch that is the data's own composites, if it has any
    invented_share: Share = 0.25  # of synthetic composites: an invented mask, even if the photo has one
    jitter: Share = 0.2  # strength of the colour change to a whole training pair
    eval_size: Whole = 256  # score at this size; 0: at full size
    # The paper: --model=efficientnet --loss=dynamic. Its enhancer corrects a whole frame, and takes no mask
    loss_stride: Count = 4  # the loss is taken on every n-th row and column
    # Ours: --model=survey, or dino, which adds a frozen DINOv2. A share is a probability, for each synthetic composite
    width: Count = 64  # of the network's hidden layers
    rounds: Count = 2  # each corrects the result of the one before, with the same weights
    unchanged_share: Share = 0.25  # the object is left as it is, so the right answer is no change
    transfer_share: Share = 0.25  # otherwise: it takes another object's mean and deviation, not another camera
    regrade_share: Share = 0.0  # if neither: it is retouched, or takes the histogram of a similar object
    pasted_share: Share = 0.35  # the edge meets another background, so that nothing continues across it
    region_share: Share = 0.0  # the mask is all but the object
    backdrop_share: Share = 0.0  # the background is flat, so it tells nothing, and the object is left as it is
    mood_share: Share = 0.0  # the scene is grey or sepia, or at dusk or night, and the object is not
    # Data and training
    data: str = ""  # a folder; empty: built-in data
    val_data: str = ""  # empty: the validation split of data, or a stable tenth of it
    max_samples: Whole = 0  # train on a stable subset of this size; 0: all
    init_from: str = ""  # start from this checkpoint's weights, with a fresh optimiser
    max_steps: Count = 3000  # length of the schedule
    batch_size: Count = 32  # global: split over ranks and micro-steps
    grad_accum: Count = 1  # micro-steps in a step
    lr: Amount = 3e-3  # peak learning rate
    muon: Amount = 0.0  # hidden layers learn by Muon, at this multiple of lr; 0: by AdamW, like the rest
    betas: tuple[Beta, Beta] = (0.9, 0.99)  # of AdamW
    schedule: Literal["cosine", "step"] = "cosine"  # step: x0.1 after 25/60 and 50/60 of the run
    warmup_steps: Whole = 50  # linear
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
    num_workers: Whole = 1  # loader processes for each rank; a batch takes nearly as long to draw as to learn
    cache_dir: str = ""  # keep decoded samples here, and empty it yourself; empty: they last for one job
    log_every: Whole = 50  # steps; 0: only at the end
    eval_every: Whole = 1000  # steps; 0: only at the end
    save_every: Whole = 500  # steps; 0: only with an evaluation or a stop
    keep_every: Whole = 0  # steps between numbered checkpoints; 0: none
    input: str = ""  # predict: an image, a video, or a folder of them
    output: str = ""  # the folder that predict, or eval, writes to
    mask: str = ""  # predict: a file, or a folder matched by stem; a video takes one image or a mask video
    background: str = ""  # predict: paste the input, a cut-out, onto this picture or video (or a folder of them)
    place: tuple[float, float] = (0.5, 0.5)  # of the cut-out's centre, in fractions of the background's size
    scale: Amount = 0.0  # of the cut-out; 0: its own size, or less if it would not fit
    arguments: str = ""  # predict: apply this edited JSON (or a folder of them) in place of the model's answer
    strength: Share = 1.0  # eval and predict: scales the arguments, from 0 (no change) to 1
    cube: bool = False  # predict: for an image, also write a 33x33x33 look-up table
    smoothing: Amount = 1.0  # predict: seconds over which a video's arguments are smoothed; 0: none

    @property
    def reads_surveys(self) -> bool:
        return self.model in ("survey", "dino")

    @property
    def backbone_weights(self) -> str:
        default = "facebook/dinov2-small" if self.reads_surveys else "timm/tf_efficientnet_b0.aa_in1k"
        return default if self.weights == "auto" else self.weights

    @property
    def dino_weights(self) -> str:
        return self.backbone_weights if self.model == "dino" else ""


# These settings may change when a run resumes. Every other one is part of the run's name.
OPERATIONAL = {*data.OPERATIONAL, "mask", "background", "place", "scale", "arguments", "strength", "cube", "smoothing"}
MODEL_SETTINGS = ("model", "width", "rounds", "weights", "size")  # --init_from brings these along
FIXED_FACTS = ("filters",)  # facts, which a checkpoint keeps beside its settings, that may not change on a resume

# ---- What both methods share

FILTERS = dict(models.ALL_FILTERS)  # add your own here: FILTERS["name"] = function. A checkpoint keeps the names
LEFT_OUT = {"efficientnet": ["tint"], "enhancer": ["tint", "temperature"]}  # filters that the paper's networks lack
OUR_SHARES = [f"{kind}_share" for kind in ("unchanged", "transfer", "regrade", "pasted", "region", "backdrop", "mood")]
UNUSED = {  # the settings that each model would ignore
    "survey": ["loss_stride", "weights"],
    "dino": ["loss_stride"],
    "efficientnet": ["width", "rounds", *OUR_SHARES],
    "enhancer": ["width", "rounds", *OUR_SHARES, "invented_share"],
}

Batch = dict[str, Tensor]
TrainSet = tuple[list[data.Photo], list[data.Photo]]  # all photos, and those that come with a composite


def filter_names(model: str) -> list[str]:
    return [name for name in FILTERS if name not in LEFT_OUT.get(model, [])]


def check_settings(cfg: Config) -> None:
    if cfg.reads_surveys and cfg.loss in ("dynamic", "last"):
        raise UserError(f"--loss={cfg.loss} needs the stages of --model=efficientnet or enhancer")
    for key in UNUSED[cfg.model]:
        if getattr(cfg, key) not in (getattr(Config, key), 0, ""):
            raise UserError(f"--model={cfg.model} has no use for --{key}")


def load_data(cfg: Config, known: dict) -> tuple[TrainSet, list[data.Photo], dict]:
    """The training set, the validation items, and the facts that build_model needs. `known` are a checkpoint's."""
    if cfg.mode == "train" and (cfg.init_from or not known):  # a new run
        check_settings(cfg)
    names = filter_names(cfg.model)
    if cfg.mode == "train" and known and known["filters"] != names[: len(known["filters"])]:
        raise UserError(f"the checkpoint's filters are {known['filters']}, so these must begin with them: {names}")
    facts = known | {"filters": names}
    if not cfg.reads_surveys and not known:
        facts["backbone"] = models.efficientnet_name(cfg.backbone_weights)

    data.describe_object.cache_clear()  # the files may have changed since an earlier job of this process
    photos, val = data.load_splits(functools.partial(data.find_photos, for_eval=cfg.mode == "eval"), cfg)
    composites = [photo for photo in photos if photo.composite]
    if cfg.mode == "train" and cfg.real_share == 1 and not composites:
        raise UserError(f"{cfg.data or 'the built-in data'}: has no composites, which --real_share=1 needs")
    if cfg.model == "dino":  # expected colours that came from more photos stay frozen: a few would be learned by heart
        earlier = known.get("expectation_photos", 0)
        facts["expectation_photos"] = max(earlier, len(photos))
        facts["keeps_expectation"] = earlier > len(photos)
    val = [photo._replace(seed=i) for i, photo in enumerate(val)]
    return (photos, composites), val, facts


def build_model(cfg: Config, facts: dict, pretrained: bool) -> nn.Module:
    if unknown := [name for name in facts["filters"] if name not in FILTERS]:
        raise UserError(f"the checkpoint has filters that this script lacks: {unknown}; use the script that trained it")
    if newer := [name for name in filter_names(cfg.model) if name not in facts["filters"]]:
        data.say(f"the checkpoint was trained without the filters {newer}, so it does not use them")
    filters = {name: FILTERS[name] for name in facts["filters"]}
    if cfg.model == "dino" and not cfg.weights:
        raise UserError("--model=dino needs --weights; --model=survey is the same network without DINOv2")
    if cfg.reads_surveys:
        model = models.SurveyNet(filters, cfg.width, uses_dino=cfg.model == "dino", rounds=cfg.rounds)
        if cfg.model == "dino" and facts.get("keeps_expectation"):
            model.expected.requires_grad_(False)
        return model
    weights = cfg.backbone_weights if pretrained else ""
    backbone = facts.get("backbone", models.PUBLISHED_BACKBONE)
    return models.PublishedHarmonizer(filters, backbone, weights, enhancer=cfg.model == "enhancer")


def make_sample(train_set: TrainSet, cfg: Config, step: int, position: int, rng: np.random.Generator) -> dict:
    photos, composites = train_set
    is_synthetic = not composites or position >= math.ceil(cfg.real_share * cfg.batch_size)
    pool = photos if is_synthetic else composites
    photo = pool[rng.integers(len(pool))]
    if cfg.reads_surveys:
        return data.survey_sample(photo, is_synthetic, photos, cfg, rng)
    ranges = np.array([SYNTHESIS_RANGES.get(name, 0.4) for name in filter_names(cfg.model)])
    sample = data.picture_sample(photo, is_synthetic, cfg, rng)
    sample["arguments"] = rng.uniform(-ranges, ranges).astype(np.float32)  # of the filters that make its composite
    return sample


class Objective(nn.Module):
    """A batch to its named loss terms. Every pass of a step is inside this one forward, as DDP needs."""

    def __init__(self, model: nn.Module, cfg: Config) -> None:
        super().__init__()
        self.model = model
        self.cfg = cfg

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        if self.cfg.reads_surveys:
            return survey_losses(self.model, batch, self.cfg)
        return picture_losses(self.model, batch, self.cfg)


def error_loss(fmse: Tensor, cfg: Config) -> Tensor:
    """Like L1, the root favours the median over the mean, so the model leaves an ambiguous photo unchanged."""
    return 10 * (fmse + 1e-3).sqrt() if cfg.loss == "root" else 100 * fmse


def build_optimizer(model: nn.Module, cfg: Config) -> torch.optim.Optimizer:
    trainable = [weight for weight in model.parameters() if weight.requires_grad]
    if not cfg.muon:
        return torch.optim.AdamW(trainable, cfg.lr, cfg.betas, weight_decay=cfg.weight_decay, fused=True)
    hidden = [weight for weight in trainable if weight.ndim > 1 and min(weight.shape[:2]) >= 16]
    others = [weight for weight in trainable if not any(weight is other for other in hidden)]
    groups = [{"params": others}, {"params": hidden, "muon": True, "lr": cfg.muon * cfg.lr, "rounds": 4}]
    return models.Muon(groups, cfg.lr, cfg.betas, weight_decay=cfg.weight_decay, fused=True)


def schedule(step: int, cfg: Config, history: list[dict]) -> dict[str, float]:
    """The optimiser's settings at a step. `history` holds the evaluations so far."""
    progress = step / cfg.max_steps
    if cfg.schedule == "step":
        decay = 0.1 ** sum(progress >= epoch / 60 for epoch in (25, 50))  # of the published 60 epochs
    else:
        decay = (1 + math.cos(math.pi * progress)) / 2
    warmup = min((step + 1) / (cfg.warmup_steps + 1), 1)
    return {"lr": cfg.lr * decay * warmup}


# ---- The paper: spoil the object with random filters, and learn to undo them one filter (a stage) at a time

SYNTHESIS_RANGES = {"temperature": 0.3, "brightness": 0.5, "contrast": 0.5, "saturation": 0.6}  # any other: 0.4


def synthesize(real: Tensor, mask: Tensor, arguments: Tensor, filters: models.Filters) -> tuple[Tensor, list[Tensor]]:
    """A composite, and the whole-frame target of each filter: the same filters, run from last to first."""
    backwards = dict(reversed(filters.items()))
    *targets, changed = models.filter_stages(real, arguments.flip(1), backwards)
    return torch.lerp(real, changed, mask), targets[::-1]


def masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    total = (values * mask).sum((2, 3))  # [B, C]
    return total / (mask.sum((2, 3)) + 1e-6)


def criterion(difference: Tensor, mask: Tensor) -> Tensor:
    """The published loss of one stage, per sample."""
    smooth_l1 = (difference**2 + 1e-6).sqrt()
    return masked_mean(smooth_l1 + 10 * difference**2, mask).sum(1)


def dynamic_loss(stage_losses: Tensor) -> Tensor:
    """[filters, B] to [B]: each stage answers for the error that it added. The value is 1; the gradient counts."""
    rises = (stage_losses[1:] - stage_losses[:-1].detach()).relu()
    added = torch.cat([stage_losses[:1], rises]).sum(0)
    return added / (added.detach() + 1e-9)


def picture_losses(model: Any, batch: Batch, cfg: Config) -> dict[str, Tensor]:
    real, given, mask = models.to_float(batch["layers"]).split(3, 1)  # the true photo, the data's composite, the mask
    gain = batch["gain"][..., None, None]  # [B, 3, 1, 1]: colour jitter
    real = (real * gain).clamp(max=1)
    given = (given * gain).clamp(max=1)
    synthetic, targets = synthesize(real, mask, batch["arguments"], model.filters)
    is_synthetic = batch["is_synthetic"]  # only these have a target for every stage
    composite = torch.where(is_synthetic.view(-1, 1, 1, 1), synthetic, given)
    arguments = model(composite, mask).float().clamp(-1, 1)

    # The error after each filter, on every n-th row and column.
    some = np.s_[..., :: cfg.loss_stride, :: cfg.loss_stride]
    composite = composite[some].contiguous()
    real = real[some]
    mask = mask[some].contiguous()
    stages = models.filter_stages(composite, arguments, model.filters)[1:]
    errors = []
    for stage, target in zip(stages, targets):
        errors.append(composite.lerp(stage, mask) - real.lerp(target[some], mask))
    stage_losses = torch.stack([criterion(error, mask) for error in errors])  # [filters, B]
    fmse = masked_mean(errors[-1] ** 2, mask).mean(1)  # [B]

    if cfg.loss == "dynamic":
        loss = torch.where(is_synthetic, dynamic_loss(stage_losses), 10 * stage_losses[-1])
    elif cfg.loss == "last":
        loss = 10 * stage_losses[-1]
    else:
        loss = error_loss(fmse, cfg)

    terms = {"loss": loss.mean(), "fmse": 255**2 * fmse.mean()}
    for name, stage_loss in zip(model.filters, stage_losses):
        terms[name] = (stage_loss * is_synthetic).sum() / is_synthetic.sum().clamp(min=1)
    return terms


# ---- Ours: undo the difference between two cameras. A step sees only surveys (see models.py), never whole pictures

COLOUR_WEIGHT = 3  # extra, on errors of hue and saturation: the eye forgives a wrong brightness sooner


def survey_losses(model: Any, batch: Batch, cfg: Config) -> dict[str, Tensor]:
    original = models.to_float(batch["real"])  # [B, 2, 3, rows, 4]: the object's colours, and the background's
    composite, real = data.synthesize_survey(original, batch)
    expectation = model.expect(batch["features"]) if cfg.model == "dino" else None
    arguments = model(composite, batch["area"], batch["features"], expectation)

    spots = composite[:, :, :, models.SPOTS]  # the loss needs no other rows
    result = models.filter_object(spots, batch["area"], arguments, model.filters, spots=slice(None))
    error = result - real[:, 0, :, models.SPOTS]
    fmse = error.square().mean((1, 2, 3))  # [B]
    chroma_error = error - error.mean(1, keepdim=True)
    colour = chroma_error.square().mean((1, 2, 3))
    terms = {"loss": error_loss(fmse + COLOUR_WEIGHT * colour, cfg).mean()}
    terms["fmse"] = 255**2 * fmse.mean()
    terms["colour"] = 255**2 * colour.mean()

    if expectation:  # learn the colours of things from the photo as it was, by Gaussian likelihood
        expected, log_precision = expectation
        surprise = model.spot_colours(original) - expected
        terms["surprise"] = (log_precision.exp() * surprise**2 - log_precision).mean()
        terms["loss"] = terms["loss"] + terms["surprise"]
    return terms


# ---- Scoring


def preprocess(image: np.ndarray, mask: np.ndarray, cfg: Config, device: torch.device) -> tuple:
    """The inputs of a network's `estimate`. They need no model, so a loader's workers can prepare them."""
    if cfg.reads_surveys:
        return data.survey_picture(image, mask, cfg.size, cfg.dino_weights, device)
    return image, mask, cfg.size


def estimate(model: Any, cfg: Config, image: np.ndarray, mask: np.ndarray, inputs: tuple = ()) -> Tensor:
    """The filters' arguments [1, filters] for a picture, scaled by cfg.strength."""
    inputs = inputs or preprocess(image, mask, cfg, next(model.parameters()).device)
    arguments = model.estimate(*inputs)
    if cfg.reads_surveys and mask.min() == mask.max() > 0:
        data.warn_once("a mask covers its whole picture, so there is no background to match and nothing is changed")
        return torch.zeros_like(arguments)
    strength = 1 if cfg.mode == "train" else cfg.strength  # it is no part of a run, so it must not choose best.pt
    return strength * arguments if mask.any() else torch.zeros_like(arguments)


def calibrate(model: nn.Module, train_set: Any, cfg: Config, device: torch.device) -> dict:
    """Before each evaluation: facts that are fitted on the training set, such as thresholds. This task has none."""
    return {}


def read_item(photo: data.Photo, cfg: Config, facts: dict) -> tuple:
    """The real image, the mask, the composite, and the network's inputs for the composite and for the real image.

    What a photo lacks is made from its seed alone, so that every model and loss is scored on the same composites.
    """
    real, mask, composite = data.read_photo(photo)
    rng = np.random.default_rng(photo.seed)
    cpu = torch.device("cpu")
    if cfg.model == "enhancer":
        mask = data.whole_mask(real)
    elif mask is None:
        mask = data.invent_mask(real, rng)
    if composite is None:
        camera = torch.tensor(data.draw_camera(rng, severity=1)[None])
        composite = models.recolour(real, mask, functools.partial(data.change_camera, settings=camera), cpu)
    return real, mask, composite, preprocess(composite, mask, cfg, cpu), preprocess(real, mask, cfg, cpu)


def foreground_mse(image: np.ndarray, real: np.ndarray, mask: np.ndarray) -> float:
    """fMSE, in 8-bit levels."""
    inside = mask > 127
    error = image[inside].astype(np.float32) - real[inside]
    return float(np.mean(error**2)) if error.size else 0.0


def compare(image: np.ndarray, real: np.ndarray, mask: np.ndarray) -> dict[str, float]:
    from skimage.metrics import mean_squared_error, structural_similarity

    image = image.astype(np.float32)  # or scikit-image would take float64, and twice the memory
    mse = float(mean_squared_error(image, real))
    psnr = 10 * math.log10(255**2 / max(mse, 1e-4))
    ssim = float(structural_similarity(image, real, channel_axis=2, data_range=255))
    return {"mse": mse, "fmse": foreground_mse(image, real, mask), "psnr": psnr, "ssim": ssim}


def score(
    model: Any, photo: data.Photo, index: int, cfg: Config, device: torch.device, loaded: tuple
) -> tuple[dict, dict]:
    """The scores of one validation item, and its pictures for the preview, by title."""
    real, mask, composite, composite_inputs, real_inputs = loaded
    arguments = estimate(model, cfg, composite, mask, composite_inputs)  # at full size
    needless_arguments = estimate(model, cfg, real, mask, real_inputs)
    if cfg.eval_size:
        real = data.resize(real, cfg.eval_size, cfg.eval_size)
        composite = data.resize(composite, cfg.eval_size, cfg.eval_size)
        mask = data.resize(mask, cfg.eval_size, cfg.eval_size, nearest=True)
    if min(mask.shape) < 7:
        raise UserError(f"{photo.name}: SSIM needs 7x7 pixels; give a larger --eval_size")
    result = models.harmonize(composite, mask, arguments, model.filters)
    if cfg.mode == "eval" and cfg.output:
        data.write_image(Path(cfg.output, f"{photo.name}.png"), result)

    row = compare(result, real, mask)
    for key, value in compare(composite, real, mask).items():
        row[f"baseline_{key}"] = value
    row["made_worse"] = float(row["fmse"] > row["baseline_fmse"])
    # The harm that is done to a photo with nothing wrong in it.
    untouched = models.harmonize(real, mask, needless_arguments, model.filters)
    row["untouched_fmse"] = foreground_mse(untouched, real, mask)
    row["val_loss"] = 100 * row["fmse"] / 255**2 if arguments.isfinite().all() else math.nan
    if photo.composite:  # iHarmony4's subsets are reported apart too
        subset = photo.composite.absolute().parents[1].name
        row |= {f"{key}_{subset}": row[key] for key in ("mse", "fmse", "psnr", "baseline_fmse")}
    return row, models.preview_row(composite, real, mask, arguments, model.filters)


def summarize(rows: list[dict], facts: dict) -> dict[str, float]:
    keys = dict.fromkeys(key for row in rows for key in row)
    columns = {key: [row[key] for row in rows if key in row] for key in keys}  # a subset's keys are in its rows only
    means = {key: float(np.mean(column)) for key, column in columns.items()}
    return means | {"fmse_median": float(np.median(columns["fmse"]))}


# ---- One picture, and files


@torch.no_grad()
def harmonize(
    model: Any, cfg: Config, image: np.ndarray, mask: np.ndarray | None = None, arguments: dict | None = None
) -> tuple[np.ndarray, dict[str, float]]:
    """The harmonized image, and the arguments that made it, by name. Given `arguments` replace the model's.

    image: uint8 RGB [H, W, 3]. mask: [H, W], bool or uint8 with 255 on the object; the enhancer needs none.
    """
    if image.dtype != np.uint8 or image.shape[2:] != (3,):
        raise UserError(f"the image must be uint8 RGB [H, W, 3], not {image.dtype} {list(image.shape)}")
    if mask is None:
        mask = data.whole_mask(image)
    if mask.dtype not in (np.uint8, bool) or mask.shape != image.shape[:2]:
        raise UserError(f"the mask must be bool or uint8 {list(image.shape[:2])}, not {mask.dtype} {list(mask.shape)}")
    if mask.max() <= 1:  # bool, or a label
        mask = mask * np.uint8(255)

    if arguments is None:
        filters = model.filters
        values = estimate(model, cfg, image, mask)
    else:
        filters = FILTERS
        values = cfg.strength * data.parse_arguments(arguments, filters, "arguments")
    result = models.harmonize(image, mask, values.to(next(model.parameters()).device), filters)
    return result, dict(zip(filters, values[0].tolist()))


def predict(model: Any, cfg: Config, facts: dict, device: torch.device) -> None:
    from predict.harmonizer import harmonize_files

    filters = FILTERS if cfg.arguments else model.filters
    harmonize_files(functools.partial(estimate, model, cfg), filters, cfg, device)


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
