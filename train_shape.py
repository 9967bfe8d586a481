"""Shape sensing: the 3D centreline of a continuum robot from one fixed camera.

    python train_shape.py                                               # built-in simulator
    python train_shape.py config/shape_cpu.py --data=my_rig
    torchrun --nproc_per_node=4 train_shape.py --model=voting
    python train_shape.py --mode=predict --input=frames --output=result

After Shentu et al., "MoSS" (RA-L 2024). Data layouts and figures: docs/shape.md.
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
from collections.abc import Callable, Generator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

import configurator
import data
import models
from configurator import Beta, Count, Share, UserError
from data import STOP_SIGNALS, ignore_signals, say, start_records

TASK = "shape"
BEST_METRIC = "mers_mm"  # chooses best.pt
HIGHER_IS_BETTER = False


@dataclass
class Config:
    # Method
    model: Literal["direct", "voting"] = "direct"  # regress the curve, or fit it to per-pixel votes as published
    width: Count = 16  # of the first layer; the published voting model has 64
    decoders: Literal[1, 3] = 1  # voting: one for everything, or one each for point, arc length and weight
    patch: Count = 3  # voting: the first layer reads patches of this side; published: 1
    vote_stride: Literal[1, 2, 4, 8] = 4  # voting: patches between votes; published: 1
    degree: Count = 6  # of the polynomial; published: 4
    size: Count = 96  # the model sees a size x size copy
    loss: Literal["distance", "mse"] = "distance"  # mean distance, or the published squared errors
    vote_weight: float = 0.0  # voting: of the votes' mean distance from the fitted curve
    jitter: Share = 0.0  # random change of brightness, contrast, saturation and hue; real footage wants 0.1
    crop: tuple[int, ...] = ()  # left, top, right, bottom; empty: the published crop for MoSS, else the whole frame
    unit: Literal["auto", "m", "cm", "mm"] = "auto"  # of a rig's CSVs; auto: m if the curve is shorter than 5, else mm
    # Data and training
    data: str = ""  # a folder; empty: built-in data
    val_data: str = ""  # empty: the validation split of data, or a stable tenth of it
    max_samples: int = 0  # train on a stable subset of this size; 0: all
    init_from: str = ""  # start from this checkpoint's weights, with a fresh optimiser
    max_steps: Count = 1700  # length of the schedule
    batch_size: Count = 64  # global: split over ranks and micro-steps
    grad_accum: Count = 1  # micro-steps in a step
    lr: float = 3e-3  # peak learning rate
    betas: tuple[Beta, Beta] = (0.9, 0.99)  # of AdamW
    schedule: Literal["cosine", "one_cycle"] = "cosine"  # one_cycle: rises for 30 % of the run, and cycles beta 1
    warmup_steps: int = 100  # linear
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
    eval_every: int = 2500  # steps; 0: only at the end
    save_every: int = 1000  # steps; 0: only with an evaluation or a stop
    keep_every: int = 0  # steps between numbered checkpoints; 0: none
    input: str = ""  # predict: an image, a video, or a folder of them
    output: str = ""  # the folder that predict, or eval, writes to


# These settings may change when a run resumes. Every other one is part of the run's name.
OPERATIONAL = {*data.OPERATIONAL}

# ---- Method

KEY_POINTS = np.s_[:, 5::5]  # of a batch of curves, the ten that the paper scores: s = 0.1, 0.2, ..., 1
LOSS_SCALE = 100  # as published; a distance then reads in centimetres
MEAN_OF = 256  # training labels that make the mean curve


def build_network(cfg: Config) -> nn.Module:
    """Any module that maps images [B, 3, size, size] to a polynomial's coefficients [B, terms, 3] can stand here."""
    if cfg.model == "direct":
        return models.CurveRegressor(cfg.width, cfg.degree, cfg.size)
    if cfg.size % (16 * cfg.patch) or cfg.width % 2:
        raise UserError(f"the voting model needs an even width, and a size that is a multiple of {16 * cfg.patch}")
    return models.CurveVoter(cfg.width, cfg.degree, cfg.decoders, cfg.patch, cfg.vote_stride)


def build_model(cfg: Config, facts: dict, pretrained: bool) -> models.ShapeModel:
    """The network, inside the wrapper that turns its coefficients into points in metres."""
    return models.ShapeModel(build_network(cfg), facts["mean_curve"])


def load_data(cfg: Config) -> tuple[list[data.RobotFrame], list[data.RobotFrame], dict]:
    """The training set, the validation items, and facts about the data that the model needs."""
    frames, val = data.load_splits(data.find_robot_frames, cfg)
    if cfg.mode != "train":
        return frames, val, {}
    if not cfg.data:  # rendering a shape costs more than learning from it, so a short run takes fewer
        frames = frames[: max(cfg.max_steps * cfg.batch_size // 32, 256)]
    curves = []
    problems = []
    for frame in frames[:: math.ceil(len(frames) / MEAN_OF)]:
        try:
            curves.append(data.read_label(frame, cfg.unit))
        except data.BadFile as error:
            problems.append(error)  # named when training meets it
    if not curves:
        raise problems[0]
    say(f"the robot is {1000 * data.curve_length(curves[0]):.0f} mm long (if not, set --unit)")
    facts = {"mean_curve": np.mean(curves, 0).tolist(), "is_moss": frames[0].is_moss or not cfg.data}
    return frames, val, facts


def make_sample(
    train_set: list[data.RobotFrame], cfg: Config, step: int, position: int, rng: np.random.Generator
) -> dict[str, np.ndarray]:
    frame = train_set[rng.integers(len(train_set))]
    sample = {
        "curve": data.read_label(frame, cfg.unit),  # [51, 3], metres
        "image": data.read_view(frame, cfg.crop, cfg.size),  # uint8 [size, size, 3]
    }
    if cfg.jitter:
        sample["jitter"] = rng.uniform(-cfg.jitter, cfg.jitter, 4).astype(np.float32)
    return sample


class Objective(nn.Module):
    """A batch to its named loss terms. Every pass of a step is inside this one forward, as DDP needs."""

    def __init__(self, model: nn.Module, cfg: Config) -> None:
        super().__init__()
        if not isinstance(model, models.ShapeModel):
            raise UserError(
                "build_model must return a models.ShapeModel, which holds the mean curve for evaluation; "
                f"return your {type(model).__name__} from build_network instead"
            )
        self.model = model
        self.cfg = cfg

    def forward(self, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        image = models.to_float(batch["image"])
        if self.cfg.jitter:
            image = models.jitter_colours(image, batch["jitter"])
        curve, votes = self.model(image)
        miss = curve - batch["curve"]  # [B, 51, 3], metres
        errors = miss.square().mean(2) if self.cfg.loss == "mse" else miss.norm(dim=2)
        errors = LOSS_SCALE * errors  # [B, 51]
        terms = {
            "key_points": errors[KEY_POINTS].mean(),
            "tip": errors[:, -1].mean(),
            "dense": errors.mean(),
        }
        if votes and self.cfg.vote_weight:
            strays = votes[2]
            terms["votes"] = self.cfg.vote_weight * strays.mean().double()
        return {"loss": torch.stack(list(terms.values())).sum(), **terms}


def build_optimizer(model: nn.Module, cfg: Config) -> torch.optim.Optimizer:
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return torch.optim.AdamW(trainable, cfg.lr, cfg.betas, weight_decay=cfg.weight_decay, fused=True)


def schedule(step: int, cfg: Config, history: list[dict]) -> dict[str, float | tuple[float, float]]:
    """The optimiser's settings at a step. `history` holds the evaluations so far."""
    if cfg.schedule == "cosine":
        decay = (1 + math.cos(math.pi * step / cfg.max_steps)) / 2
        warmup = min((step + 1) / (cfg.warmup_steps + 1), 1)
        return {"lr": cfg.lr * decay * warmup}

    # One cycle, with the constants of torch's OneCycleLR.
    peak = 0.3 * cfg.max_steps - 1
    if step < peak:
        from_peak = 1 - step / peak
        floor = 1 / 25
    else:
        from_peak = (step - peak) / (cfg.max_steps - 1 - peak)
        floor = 1 / 25e4
    height = (1 + math.cos(math.pi * from_peak)) / 2  # 1 at the peak, 0 at both ends
    lr = cfg.lr * (floor + (1 - floor) * height)
    beta1 = 0.95 - 0.1 * height
    return {"lr": lr, "betas": (beta1, cfg.betas[1])}


# ---- Evaluate


def errors_mm(curve: np.ndarray, truth: np.ndarray) -> dict[str, float]:
    """The paper's mean errors of the robot's shape (MERS) and of its tip (MERT)."""
    distances = 1000 * np.linalg.norm(curve - truth, axis=1)  # [51]
    at_key_points = distances[KEY_POINTS[1]]
    return {"mers_mm": float(at_key_points.mean()), "mert_mm": float(distances[-1])}


def sense(model: nn.Module, view: np.ndarray, device: torch.device) -> tuple[np.ndarray, list[Tensor]]:
    """One view, uint8 [size, size, 3], to its curve [51, 3] in metres, and the votes."""
    curve, votes = model(models.to_tensor(view, device))
    return curve[0].cpu().numpy(), votes


def score(
    model: models.ShapeModel, frame: data.RobotFrame, index: int, cfg: Config, device: torch.device
) -> tuple[dict[str, float], list[np.ndarray]]:
    """The scores of one validation item, and its row of the preview."""
    truth = data.read_label(frame, cfg.unit)
    view = data.read_view(frame, cfg.crop, cfg.size)
    curve, votes = sense(model, view, device)
    if cfg.mode == "eval" and cfg.output:
        data.write_json(Path(cfg.output, f"{frame.name}.json"), {"points_mm": (1000 * curve).tolist()})

    row = errors_mm(curve, truth)
    row["val_loss"] = float(LOSS_SCALE * np.linalg.norm(curve - truth, axis=1).mean())
    for key, value in errors_mm(model.mean_curve.cpu().numpy(), truth).items():
        row[f"baseline_{key}"] = value
    vote_maps = [models.to_image(plane) for plane in votes[:2]]  # weight and arc length
    return row, [view, *vote_maps, data.plot_curves([curve, truth], 160)]


def summarize(rows: list[dict], facts: dict) -> dict[str, float]:
    return {key: float(np.mean([row[key] for row in rows])) for key in rows[0]}


# ---- Predict


def predict_file(model: nn.Module, cfg: Config, facts: dict, device: torch.device, job: data.Job) -> None:
    if "video" in job.inputs:
        path = job.inputs["video"]
        with data.replacing(job.outputs["lines"]) as partial, partial.open("w") as file:
            for seconds, image in data.read_video(path):
                view = data.robot_view(image, path, cfg.crop, facts["is_moss"], cfg.size)
                curve, _ = sense(model, view, device)
                print(json.dumps({"seconds": float(seconds), "points_mm": (1000 * curve).tolist()}), file=file)
    else:
        path = job.inputs["image"]
        view = data.robot_view(data.read_image(path), path, cfg.crop, facts["is_moss"], cfg.size)
        curve, _ = sense(model, view, device)
        data.write_json(job.outputs["points"], {"points_mm": (1000 * curve).tolist()})
        data.write_image(job.outputs["picture"], data.picture_row([view, data.plot_curves([curve])], 256))


def predict(model: nn.Module, cfg: Config, facts: dict, device: torch.device) -> None:
    jobs = data.shape_jobs(cfg.input, cfg.output)
    predict_all(jobs, functools.partial(predict_file, model, cfg, facts, device))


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
