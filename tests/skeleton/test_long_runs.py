"""What a run of days meets. The skeleton is the same text in every script, so most of this is tried on one."""

import contextlib
import json
import math
import os
import shutil
import signal
import sys
import threading
import time
from pathlib import Path
from unittest import mock

import pytest
import torch
from helpers import finish, free_port, last_json, refusal, rows, start, torchrun
from tiny_data import save, scene

from data import plain_errors, stop_on_signals


@pytest.fixture
def one(tiny):
    return tiny("train_template")


def endless(script, *flags, **options):
    """A run in `run` that has logged a step, and would never save or end by itself."""
    log = Path("run/metrics.jsonl")
    before = log.stat().st_mtime_ns if log.exists() else 0
    flags = [*flags, "--out_dir=run", "--max_steps=1000000", "--save_every=0", "--eval_every=0", "--max_minutes=9"]
    process = start([sys.executable, script.path, *script.flags, *flags], **options)
    while process.poll() is None and not (log.exists() and log.stat().st_size and log.stat().st_mtime_ns != before):
        time.sleep(0.01)
    return process


def test_a_folder_takes_one_run_at_a_time_and_a_kill_frees_it(one):
    process = endless(one, "--num_workers=1")
    flags = "--out_dir=run", "--max_steps=1000000", "--max_minutes=1e-9"
    try:
        assert "another run is using it" in refusal(one.train, *flags)
        process.kill()  # the rank alone: its worker may live on for some seconds
        process.wait()
        assert one.train(*flags) == {"step": 1, "stopped": True}
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        finish(process, ok=False)


@pytest.mark.parametrize("number", [signal.SIGHUP, signal.SIGUSR1], ids=["SIGHUP", "SIGUSR1"])
def test_a_hang_up_or_a_warning_saves_even_when_nobody_reads_stderr(one, number):
    reader, writer = os.pipe()
    os.close(reader)
    process = endless(one, "--num_workers=1", stderr=writer, preexec_fn=lambda: signal.signal(number, signal.SIG_DFL))
    os.close(writer)
    os.killpg(process.pid, number)
    out, _ = finish(process)
    assert last_json(out) == {"step": rows("run")[-1]["step"], "stopped": True}
    assert torch.load("run/last.pt")["step"] == last_json(out)["step"] > 0


def test_nohup_keeps_its_meaning(monkeypatch):
    installed = []
    monkeypatch.setattr(signal, "getsignal", lambda number: signal.SIG_IGN)
    monkeypatch.setattr(signal, "signal", lambda number, handler: installed.append(number))
    stop_on_signals()
    assert installed == [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1]


def fail_in_third_step(script, patch, error):
    forward, calls = script.module.Objective.forward, []

    def failing(*args):
        calls.append(forward(*args))  # BatchNorm has seen the batch by now
        if len(calls) == 3:
            raise error
        return calls[-1]

    patch.setattr(script.module.Objective, "forward", failing)


def real_allocation_error():
    with pytest.raises(RuntimeError) as caught:
        torch.empty(2**60, dtype=torch.uint8)
    return caught.value


@pytest.mark.parametrize(
    ("error", "words"),
    [
        (MemoryError(), "out of memory"),
        (real_allocation_error(), "out of memory"),
        (torch.OutOfMemoryError("CUDA out of memory. Tried to allocate"), "--grad_accum"),
        (RuntimeError("derivative for aten::grid_sampler_2d_backward is not implemented"), "--second_order"),
        (torch.distributed.DistBackendError("NCCL error in: a.cpp\nLast error:\nNo space in /dev/shm"), "/dev/shm"),
    ],
)
def test_a_lack_of_memory_and_nccls_cause_get_one_line(one, monkeypatch, error, words):
    fail_in_third_step(one, monkeypatch, error)
    assert words in refusal(one.train, "--out_dir=run")


def strict_json(text):
    return json.loads(text, parse_constant=lambda name: pytest.fail(f"{name} is not JSON"))


def test_a_nan_score_is_never_best_and_fails_the_run_in_valid_json(one, monkeypatch):
    scores, summarize = iter([math.nan, 5.0, math.nan, math.nan]), one.module.summarize
    monkeypatch.setattr(one.module, "summarize", lambda *args: summarize(*args) | {"psnr": next(scores)})
    assert "psnr is nan" in refusal(one.train, "--out_dir=run", "--eval_every=1")
    assert (torch.load("run/best.pt")["step"], torch.load("run/last.pt")["best"]) == (2, 5.0)
    logged = [strict_json(line) for line in Path("run/metrics.jsonl").read_text().splitlines()]
    assert [row["psnr"] for row in logged if row["split"] == "val"] == [None, 5.0, None, None]


def test_the_scalers_warm_up_is_no_failure(one, monkeypatch):
    scaler = torch.amp.GradScaler
    monkeypatch.setattr(torch.amp, "GradScaler", lambda *args, **options: scaler(*args, init_scale=2.0**32, **options))
    one.train("--out_dir=run", "--dtype=float16", "--max_steps=25", "--batch_size=2", f"--init_from={one.checkpoint}")
    assert 5 < torch.load("run/last.pt")["skipped"] < 25 and math.isfinite(rows("run")[-1]["loss"])


@pytest.mark.parametrize("key", ["config", "model", "facts", "step", "optimizer"])
def test_a_checkpoint_with_a_missing_key_gets_one_line(one, key):
    shutil.copytree(one.checkpoint.parent, "run")
    torch.save({k: v for k, v in torch.load("run/last.pt").items() if k != key}, "run/last.pt")
    assert "run/last.pt: " in refusal(one.train, "--out_dir=run")
    if key != "optimizer":
        assert f"lacks {key}" in refusal(one.eval, "--ckpt=run/last.pt")


def test_a_restart_on_two_nodes_resumes(one):
    """A rank dies before the ranks have met, and then in a step. Only the node that fails counts a restart."""
    code = """
if RANK == 1 and os.path.exists("die early"):
    os.remove("die early")
    time.sleep(2)  # by then the other rank waits for this one
    os._exit(9)

def schedule(step, cfg, history, original=schedule):
    if RANK == 1 and step == 2 and os.path.exists("die"):
        os.remove("die")
        os._exit(9)
    if RANK == 0 and step == 2 and not os.path.exists("waited"):
        Path("waited").touch()
        data.stop_on_signals().wait(300)  # as under NCCL, until its torchrun ends it for the restart
        os._exit(0)
    return original(step, cfg, history)
"""
    Path("die").touch()
    Path("die early").touch()
    meeting = ["--nnodes=2", "--rdzv_backend=c10d", f"--rdzv_endpoint=127.0.0.1:{free_port()}", "--rdzv_id=test"]
    launcher = torchrun(1, *meeting, "--max-restarts=4", "--local_addr=127.0.0.1", "--rdzv_conf=last_call_timeout=1")
    command = [*launcher, one.edited(code), *one.flags, "--out_dir=run", "--save_every=2"]
    outs, errs = zip(*[finish(node) for node in [start(command), start(command)]])
    assert "run: from step 2" in "".join(errs) and last_json("".join(outs))["step"] == 4


def test_a_model_that_answers_nan_gets_no_score(script):
    state = torch.load(script.checkpoint)
    for tensor in state["model"].values():
        if tensor.is_floating_point():
            tensor.fill_(math.nan)
    torch.save(state, "nan.pt")
    assert f"{script.module.BEST_METRIC} is nan" in refusal(script.eval, "--ckpt=nan.pt")


def test_loader_workers_never_come_from_a_forkserver(one):
    code = """
torch.multiprocessing.set_start_method("forkserver")
main()
print(torch.multiprocessing.get_start_method())
exit()
"""
    out, _ = finish(start([sys.executable, one.edited(code), *one.flags, "--num_workers=1"]))
    assert out.splitlines()[-1] == "fork"


def test_a_threads_crash_is_shown(capsys):
    with mock.patch.object(threading, "excepthook"), mock.patch.object(signal, "signal"), plain_errors():
        thread = threading.Thread(target=lambda: 1 / 0)
        thread.start()
        thread.join()
    assert "ZeroDivisionError" in capsys.readouterr().err


def test_evaluation_in_workers_gives_the_same_scores(script):
    assert script.eval("--num_workers=1") == script.eval()


def test_a_resume_on_other_validation_files_is_refused_and_best_pt_stays(one):
    shutil.copytree(one.data, "mine")
    flags = "--data=mine", "--out_dir=mine/run", "--max_minutes=1e-9", "--eval_every=1"
    one.train(*flags)
    assert one.train(*flags)["step"] == 2  # its own files, though they lie in the data, are no change
    before = Path("mine/run/best.pt").read_bytes()
    save("mine/val/7.png", scene(5))
    assert "other files in --data" in refusal(one.train, *flags)
    assert "val_data=''" in refusal(one.train, *flags, f"--val_data={one.data}")
    Path("mine/val/7.png").unlink()
    assert Path("mine/run/best.pt").read_bytes() == before and one.train(*flags)["step"] == 3


def test_a_run_that_failed_before_its_first_step_takes_the_mended_data(one):
    save("mine/val/a.png", scene(0))
    save("mine/train/b.png", scene(1)).write_text("no image")
    assert "hardly any" in refusal(one.train, "--data=mine")
    save("mine/train/b.png", scene(1))
    assert one.train("--data=mine")["step"] == 4


def test_a_kill_between_an_evaluation_and_its_save_doubles_no_row(one):
    one.train("--out_dir=run", "--eval_every=1", "--max_minutes=1e-9")
    with Path("run/metrics.jsonl").open("a") as log:
        log.write('{"step": 1, "split": "val"}\n{"step": 2, "split": "train"}\n{"step": 3, "spl')
    one.train("--out_dir=run", "--eval_every=1")
    assert [[row["step"] for row in rows("run", split)] for split in ("train", "val")] == [[1, 2, 3, 4]] * 2
