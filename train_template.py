"""The smallest task that runs: remove noise from photos. Copy this file to start a task of your own.

    python train_template.py                                            # built-in scenes
    torchrun --nproc_per_node=4 train_template.py --data=photos
    python train_template.py --mode=predict --input=noisy --output=clean

Everything above the line `# ---- Train` is the task. docs/new-experiment.md says what the loop calls.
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
import torch.nn.functional as F
from filelock import FileLock
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import Dataset

import configurator
import data
import migrate
import models
from configurator import Amount, Count, UserError, Whole
from data import save_scores

TASK = "template"
BEST_METRIC = "psnr"  # chooses best.pt
HIGHER_IS_BETTER = True


@dataclass
class Config:
    # The method
    width: Count = 16  # of the U-Net's first level
    size: Count = 64  # of a training crop
    noise: Amount = 0.1  # its standard deviation, on pixels in 0..1
    # Data and training
    data: str = ""  # a folder of photos; empty: built-in data
    val_data: str = ""  # empty: the validation split of data, or a stable tenth of it
    max_samples: Whole = 0  # train on a stable subset of this size; 0: all
    init_from: str = ""  # start from this checkpoint's weights, with a fresh optimiser
    max_steps: Count = 500  # length of the schedule
    batch_size: Count = 16  # global: split over ranks and micro-steps
    grad_accum: Count = 1  # micro-steps in a step
    lr: Amount = 2e-3  # peak learning rate
    warmup_steps: Whole = 20  # linear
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
    eval_every: Whole = 250  # steps; 0: only at the end
    save_every: Whole = 500  # steps; 0: only with an evaluation or a stop
    keep_every: Whole = 0  # steps between numbered checkpoints; 0: none
    input: str = ""  # predict: an image, or a folder of them
    output: str = ""  # the folder that predict, or eval, writes to


OPERATIONAL = data.OPERATIONAL  # these may change when a run resumes; every other setting is part of its name
MODEL_SETTINGS = ("width",)  # --init_from brings these along
FIXED_FACTS: tuple[str, ...] = ()  # facts about the data that may not change when a run resumes

PHOTO_SIDE = 256  # pixels: every photo is scaled to cover a square of this side


class NoisyCrops(Dataset):
    """A plain torch Dataset. It may draw from the global generators: they are seeded for each sample."""

    def __init__(self, photos: list[data.Pair], size: int, noise: float) -> None:
        self.photos = photos
        self.size = size
        self.noise = noise

    def __len__(self) -> int:
        return len(self.photos)

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        side = max(PHOTO_SIDE, self.size)
        image = data.read_covering(self.photos[index].first, 0, side, side)  # uint8 [side, side, 3]
        top, left = torch.randint(side - self.size + 1, (2,)).tolist()
        crop = image[top : top + self.size, left : left + self.size]
        clean = models.to_float(torch.tensor(crop))  # [3, size, size]
        return {"clean": clean, "noisy": clean + self.noise * torch.randn_like(clean)}


def load_data(cfg: Config, known: dict) -> tuple[NoisyCrops, list[data.Pair], dict]:
    """The training set, the validation items, and facts about the data that the model needs."""
    photos, val = data.load_splits(data.find_pairs, cfg)
    return NoisyCrops(photos, cfg.size, cfg.noise), val, {}


def make_sample(train_set: NoisyCrops, cfg: Config, step: int, position: int, rng: np.random.Generator) -> dict:
    return train_set[int(rng.integers(len(train_set)))]


def build_model(cfg: Config, facts: dict, pretrained: bool) -> nn.Module:
    """Noisy images [B, 3, H, W] to their noise."""
    # For a task that needs a backbone, take any of timm's. `pretrained` is false when a checkpoint will fill it:
    #     timm.create_model("resnet18", pretrained=pretrained, num_classes=10)
    return models.UNet(3, 3, depth=2, width=cfg.width)


class Objective(nn.Module):
    """A batch to its named loss terms. Every pass of a step is inside this one forward, as DDP needs."""

    def __init__(self, model: nn.Module, cfg: Config) -> None:
        super().__init__()
        self.model = model

    def forward(self, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        return {"loss": F.mse_loss(denoise(self.model, batch["noisy"]), batch["clean"])}


def denoise(model: nn.Module, noisy: Tensor) -> Tensor:
    return noisy - model(noisy - 0.5)


def build_optimizer(model: nn.Module, cfg: Config) -> torch.optim.Optimizer:
    return torch.optim.AdamW(model.parameters(), cfg.lr)


def schedule(step: int, cfg: Config, history: list[dict]) -> dict[str, float]:
    """The optimiser's settings at a step. `history` holds the evaluations so far."""
    decay = (1 + math.cos(math.pi * step / cfg.max_steps)) / 2
    warmup = min((step + 1) / (cfg.warmup_steps + 1), 1)
    return {"lr": cfg.lr * decay * warmup}


def calibrate(model: nn.Module, train_set: Any, cfg: Config, device: torch.device) -> dict:
    """Before each evaluation: facts that are fitted on the training set, such as thresholds. This task has none."""
    return {}


def read_item(photo: data.Pair, cfg: Config, facts: dict) -> np.ndarray:
    """All the file reading of one validation item."""
    return data.read_covering(photo.first, 0, PHOTO_SIDE, PHOTO_SIDE)


def score(model: nn.Module, photo: data.Pair, index: int, cfg: Config, device: torch.device, loaded: Any) -> tuple:
    """The scores of one validation item, and its pictures for the preview, by title."""
    clean = models.to_tensor(loaded, device)
    noise = np.random.default_rng(index).standard_normal(clean.shape)  # the same in every run
    noisy = clean + cfg.noise * models.constant(noise, clean)
    result = denoise(model, noisy)
    error = F.mse_loss(result, clean).item()
    error_before = F.mse_loss(noisy, clean).item()
    row = {"val_loss": error, "psnr": psnr(error), "baseline_psnr": psnr(error_before)}
    if cfg.mode == "eval" and cfg.output:
        data.write_image(Path(cfg.output, f"{photo.name}.png"), models.to_image(result))
    return row, {"noisy": models.to_image(noisy), "result": models.to_image(result), "truth": models.to_image(clean)}


def psnr(mse: float) -> float:
    return -10 * math.log10(mse + 1e-10)  # dB


def summarize(rows: list[dict], facts: dict) -> dict[str, float]:
    return {key: float(np.mean([row[key] for row in rows])) for key in rows[0]}


def predict(model: nn.Module, cfg: Config, facts: dict, device: torch.device) -> None:
    from predict.jobs import Job, list_inputs, predict_all

    def clean_file(job: Job) -> None:
        noisy = models.to_tensor(data.read_image(job.inputs["image"]), device)
        data.write_image(job.outputs["image"], models.to_image(denoise(model, noisy)))

    jobs = []
    for stem, path in list_inputs(cfg.input, "input").items():
        jobs.append(Job(stem, {"image": path}, {"image": Path(cfg.output, f"{stem}.png")}))
    predict_all(jobs, clean_file)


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
