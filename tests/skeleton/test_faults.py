"""Several ranks, signals, full disks and bad files: nothing is lost, nothing hangs, and a resume is exact."""

import functools
import json
import os
import pickle
import random
import re
import resource
import shutil
import signal
import sys
import time
import types
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import ROOT, SCRIPTS, assert_same_run, finish, free_port, last_json, only, refusal, rows, start, torchrun
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tiny_data import item_image

import configurator
import data


def damaged_copy(script, validation=False):
    shutil.copytree(script.data, "damaged")
    path = item_image(script.task, Path("damaged"), validation)
    path.write_bytes(path.read_bytes()[:200])
    return path


IN_TURN = """
import importlib, json, pathlib, sys
for stem, flags in json.loads(sys.argv[1]):
    sys.argv[1:] = flags
    importlib.import_module(stem).main()
print(*(path.read_text().strip() for path in pathlib.Path("/proc/self/task").glob("*/comm")), file=sys.stderr)
"""


def test_two_ranks_agree_with_one(tiny):
    """Two micro-steps on one rank see the same samples as one on each of two ranks, even with BatchNorm."""
    runs = [(tiny(stem), []) for stem in SCRIPTS]
    meta = ["--inner_steps=1", "--rates=meta_sgd", "--attenuate", "--batch_size=2", "--max_steps=2"]
    runs.append((tiny("train_interp"), [f"--init_from={tiny('train_interp').checkpoint}", *meta]))
    runs = [(script, [*flags, "--lr=1e-4", f"--out_dir={i}"]) for i, (script, flags) in enumerate(runs)]
    commands = [(script.path.stem, [*script.flags, *flags]) for script, flags in runs]
    Path("in_turn.py").write_text(IN_TURN)  # one launch for all, as starting the ranks takes longer than the runs
    out, err = finish(start([*torchrun(2), "in_turn.py", json.dumps(commands)]))
    for i, (line, (script, flags)) in enumerate(zip(out.splitlines(), runs, strict=True)):
        result = script.train(*flags, f"--out_dir=split{i}", "--grad_accum=2")
        script.train(*flags, f"--out_dir=one{i}")
        has_batch_norm = any("running_mean" in key for key in torch.load(f"{i}/last.pt")["model"])
        for other in [f"split{i}"] if has_batch_norm else [f"split{i}", f"one{i}"]:
            for ours, theirs in zip(rows(str(i)), rows(other), strict=True):
                for key in ("loss", "grad_norm"):
                    assert ours[key] == pytest.approx(theirs[key], rel=1e-2), script.task
        assert script.eval(f"--ckpt={i}/last.pt") == last_json(line) and result.keys() == last_json(line).keys()
    # A thread of the process group that still held a tensor as Python exited would abort the process.
    threads = err.splitlines()[-1]
    assert sys.platform != "linux" or ("python" in threads and "gloo" not in threads)


@only("template")
def test_signals_at_random_moments_lose_nothing(script):
    flags, rng = ["--max_steps=60", "--save_every=1", "--eval_every=7"], random.Random(0)
    command = [sys.executable, script.path, *script.flags, *flags, "--out_dir=shaken", "--num_workers=1"]
    log = Path("shaken/metrics.jsonl")
    for number in (signal.SIGTERM, signal.SIGKILL, signal.SIGINT):
        lines = (log.read_text().count("\n") if log.exists() else 0) + rng.randint(2, 6)
        process = start(command)
        while process.poll() is None and not (log.exists() and log.read_text().count("\n") >= lines):
            time.sleep(0.002)
        time.sleep(rng.uniform(0, 0.02))
        os.killpg(process.pid, number)  # the loader's workers get it too, as they do from a terminal
        out, err = finish(process, ok=number != signal.SIGKILL)
        if number != signal.SIGKILL:
            assert last_json(out) == {"step": torch.load("shaken/last.pt")["step"], "stopped": True}
            assert "Traceback" not in err
    assert script.train(*flags, "--out_dir=shaken", "--max_minutes=1e-9")["stopped"]
    assert script.train(*flags, "--out_dir=shaken") == script.train(*flags, "--out_dir=steady")
    assert_same_run("steady", "shaken")
    assert [event.step for event in EventAccumulator("shaken").Reload().Scalars("train/loss")] == list(range(1, 61))


def test_samples_can_be_sent_to_a_spawned_worker(script):
    cfg = script.module.Config(**configurator.parse(script.module.Config, script.flags))
    sampler = functools.partial(script.module.make_sample, script.module.load_data(cfg, {})[0], cfg)
    here, there = (data.draw_batch(each, 0, 2, 2, 0) for each in (sampler, pickle.loads(pickle.dumps(sampler))))
    assert all(np.array_equal(here[key], there[key]) for key in here)


@only("panoptic")
def test_a_kill_in_the_middle_of_a_save_and_spawned_workers(script):
    code = """
torch.multiprocessing.set_start_method("spawn", force=True)

def save_and_die(state, file, original=torch.save):
    if state["step"] == 3:
        os.fsync = lambda file: (os.ftruncate(file, 99), os.killpg(0, 9))
    original(state, file)

torch.save = save_and_die
"""
    flags = ["--out_dir=run", "--save_every=1", "--num_workers=1"]
    finish(start([sys.executable, script.edited(code), *script.flags, *flags]), ok=False)
    assert torch.load("run/last.pt")["step"] == 2
    script.train("--out_dir=run")
    assert_same_run("run", script.checkpoint.parent)


def test_a_full_disk_leaves_the_last_checkpoint_whole(tiny):
    script = tiny("train_shape")
    script.train("--out_dir=run", "--max_minutes=1e-9")
    limit = "def schedule(*args, original=schedule):\n"
    limit += f"    __import__('resource').setrlimit({resource.RLIMIT_FSIZE}, (5000, 5000))\n    return original(*args)"
    command = [sys.executable, script.edited(limit), *script.flags, "--out_dir=run", "--save_every=1"]
    _, err = finish(start([*command, "--num_workers=0"]), ok=False)
    assert "run/last.pt: cannot be written" in err.splitlines()[-1] and "Traceback" not in err
    assert torch.load("run/last.pt")["step"] == 1 and not list(Path("run").glob(".partial*"))
    script.train("--out_dir=run")
    assert_same_run("run", script.checkpoint.parent)


@pytest.mark.parametrize("damage", ["torn", "flipped", "other task", "newer format"])
@only("shape")
def test_a_bad_checkpoint_is_named_and_left_alone(script, damage):
    shutil.copytree(script.checkpoint.parent, "run")
    path, content = Path("run/last.pt"), bytearray(script.checkpoint.read_bytes())
    if damage == "flipped":
        content[content.index(b"format") + 1] ^= 1
    path.write_bytes(content[: len(content) // 2] if damage == "torn" else content)
    if change := {"other task": {"task": "other"}, "newer format": {"format": 2}}.get(damage):
        torch.save(torch.load(path) | change, path)
    before = path.read_bytes()
    assert str(path) in refusal(script.train, "--out_dir=run") and str(path) in refusal(script.eval, f"--ckpt={path}")
    assert path.read_bytes() == before


@only("shape")
def test_endless_nan_stops_the_run(script, monkeypatch):
    forward = script.module.Objective.forward
    monkeypatch.setattr(script.module.Objective, "forward", lambda *args: {"loss": forward(*args)["loss"] * torch.nan})
    assert "no finite loss" in refusal(script.train, "--out_dir=run", "--max_steps=40", "--batch_size=2")


def test_a_bad_validation_file_is_named_before_training(script):
    path = damaged_copy(script, validation=True)
    assert str(path) in refusal(script.train, "--out_dir=run", "--data=damaged")
    assert not Path("run").exists()


def test_all_bad_validation_files_are_named_at_once(tiny, capsys):
    script = tiny("train_harmonizer")
    shutil.copytree(script.data, "damaged")
    for name in "abc":
        Path(f"damaged/val/{name}.png").write_text("no image")
    said = refusal(script.train, "--data=damaged", "--num_workers=2") + capsys.readouterr().err
    assert all(f"val/{name}.png" in said for name in "abc") and "3 of 4 failed" in said


def test_a_validation_file_that_goes_bad_later_loses_no_training(tiny):
    script = tiny("train_harmonizer")
    shutil.copytree(script.data, "later")
    script.train("--out_dir=run", "--data=later", "--max_minutes=1e-9")
    Path("later/val/6.png").write_bytes(bytes(Path("later/val/6.png").stat().st_size))
    assert "later/val/6.png" in refusal(script.train, "--out_dir=run", "--data=later")
    assert torch.load("run/last.pt")["step"] == 4


def test_one_ranks_bad_validation_file_stops_every_rank(tiny):
    script = tiny("train_harmonizer")
    path = damaged_copy(script, validation=True)
    _, err = finish(start([*torchrun(2), script.path, *script.flags, "--data=damaged"]), ok=False)
    assert f"error: {path}" in err and "[rank" not in err  # torch marks each rank's traceback so


def test_an_error_in_a_loader_worker_is_one_line(tiny):
    script = tiny("train_harmonizer")
    shutil.copytree(script.data, "damaged")
    for path in Path("damaged/train").iterdir():
        path.write_text("no image")
    _, err = finish(start([sys.executable, script.path, *script.flags, "--data=damaged", "--num_workers=1"]), ok=False)
    assert err.splitlines()[-1] == "error: hardly any training file can be read" and "Traceback" not in err


def test_two_nodes_on_loopback_train_together(tiny):
    script, port = tiny("train_template"), free_port()
    nodes = [torchrun(1, "--nnodes=2", f"--node_rank={rank}", port=port) for rank in range(2)]
    processes = [start([*node, ROOT / script.path, *script.flags, "--out_dir=run"]) for node in nodes]
    (out, err), (other_out, _) = map(finish, processes)
    assert "2 rank(s)" in err and last_json(out)["step"] == 4 and not other_out
    assert rows("run")[0]["loss"] == pytest.approx(rows(script.checkpoint.parent)[0]["loss"], rel=1e-3)


def ranks_of(launcher):
    children = Path(f"/proc/{launcher.pid}/task").glob("*/children")
    return [int(pid) for path in children for pid in path.read_text().split()]


TROUBLE = """
class Objective(Objective):
    def forward(self, batch):
        terms = super().forward(batch)
        if RANK == 1 and current_step == 1:
            terms["loss"] = terms["loss"] * math.nan
        return terms

def schedule(step, cfg, history, original=schedule):
    global current_step
    current_step = step
    if RANK == 0 and step == 2 and os.path.exists("wait"):
        Path("waiting").touch()
        while os.path.exists("wait"):
            time.sleep(0.01)
    if RANK == 0 and step == 4 and os.path.exists("fill"):
        os.remove("fill")
        __import__("resource").setrlimit(__import__("resource").RLIMIT_FSIZE, (5000, 5000))
    if RANK == 0 and step == 6 and os.path.exists("die"):
        os.remove("die")
        os.fsync = lambda file: (os.ftruncate(file, 99), os.kill(os.getpid(), 9))
    return original(step, cfg, history)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="finds the ranks in /proc")
@only("shape")
def test_two_ranks_lose_nothing_to_a_second_start_sigterm_a_full_disk_or_a_kill_inside_a_save(script):
    """With BatchNorm, a NaN on one rank, an unreadable training file, and fewer validation items than ranks."""
    path = damaged_copy(script)
    flags = [script.edited(TROUBLE), *script.flags, "--data=damaged", "--max_steps=8", "--save_every=1"]
    _, err = finish(start([*torchrun(2), *flags, "--out_dir=steady"]))
    assert f"left out: {path}" in err and "Traceback" not in err and torch.load("steady/last.pt")["skipped"] == 1
    flags += ["--out_dir=run"]
    for name in ("wait", "fill", "die"):
        Path(name).touch()

    first = start([*torchrun(2), *flags, "--num_workers=1"])
    while first.poll() is None and not Path("waiting").exists():
        time.sleep(0.01)
    assert "another run is using it" in refusal(script.train, "--out_dir=run")
    for rank in ranks_of(first):
        os.killpg(rank, signal.SIGTERM)  # each rank and its worker, as SLURM does it
    Path("wait").unlink()
    assert last_json(finish(first)[0]) == {"step": 3, "stopped": True}

    _, err = finish(start([*torchrun(2, "--max-restarts=2"), *flags]))
    assert re.findall(r"run: from step (\d)", err) == ["3", "4", "6"] and "error: " in err
    assert_same_run("steady", "run")
    assert not list(Path("run").glob(".samples"))


def test_the_global_generators_give_each_sample_its_own_numbers_on_any_rank_and_worker(monkeypatch):
    def drawn(rank, ranks, workers):
        monkeypatch.setenv("RANK", str(rank))
        monkeypatch.setenv("WORLD_SIZE", str(ranks))
        cfg = types.SimpleNamespace(seed=0, batch_size=4, grad_accum=1, max_steps=1, num_workers=workers)
        torch.manual_seed(0)  # as every rank does before it builds the model
        with data.load_batches(from_global_generators, cfg, 0, torch.device("cpu")) as batches:
            return next(batches)["numbers"]

    alone = drawn(0, 1, 0)
    assert torch.equal(torch.cat([drawn(0, 2, 1), drawn(1, 2, 1)]), alone) and len(alone.unique()) == 12


def from_global_generators(step, position, rng):
    return {"numbers": np.array([torch.rand(()).item(), np.random.rand(), random.random()])}
