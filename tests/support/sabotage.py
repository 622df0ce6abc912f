"""Callbacks that make a run go wrong at a chosen moment."""

import io
import json
import os
import resource
import signal
import sys
import threading
import time
from pathlib import Path

import torch
from lightning.pytorch import Callback

from stagelm.jobs import fit
from stagelm.training import handover


def flag(name, **arguments):
    return "--trainer.callbacks+=" + json.dumps({"class_path": f"support.sabotage.{name}", "init_args": arguments})


class AtStep(Callback):
    """Acts on one rank, in the middle of an optimizer step (counted from 1)."""

    def __init__(self, step: int, action: str, rank: int = 0, once: bool = False):
        self.step, self.action, self.rank, self.once = step, action, rank, once

    def on_before_backward(self, trainer, pl_module, loss):
        if trainer.global_step + 1 != self.step or trainer.global_rank != self.rank:
            return
        if self.once:  # in this folder, however often the process is restarted
            if Path("sabotaged").exists():
                return
            Path("sabotaged").touch()
        if self.action == "raise":
            raise ZeroDivisionError("the sabotaged rank")
        if self.action == "no memory":
            torch.empty(1 << 60, dtype=torch.uint8)
        elif self.action == "fill tensorboard":
            [events] = Path(trainer.default_root_dir).glob("tensorboard/events.*")  # it is opened for each write
            events.rename("events")
            events.symlink_to("/dev/full")
        elif self.action == "nan gradient":
            loss.register_hook(lambda gradient: gradient * torch.nan)
        elif self.action == "fill disk":
            signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
            resource.setrlimit(resource.RLIMIT_FSIZE, (60_000, 60_000))
        elif self.action == "wait":
            Path("waiting").touch()
            deadline = time.monotonic() + 120
            while Path("waiting").exists() and time.monotonic() < deadline:
                time.sleep(0.05)
        elif self.action == "wait for a signal":
            Path("waiting").touch()
            signal.raise_signal(signal.sigwait({signal.SIGTERM, signal.SIGUSR1}))
        elif self.action.startswith("SIG"):
            os.kill(os.getpid(), getattr(signal, self.action))

    def on_train_batch_start(self, trainer, pl_module, batch, batch_idx):
        if self.action == "nan loss" and trainer.global_step + 1 == self.step:
            batch.weights[:1] = torch.nan


class KillAtMoment(Callback):
    """SIGKILL at the n-th moment of a kind: a hook of the loop, a rename, or halfway through a checkpoint's bytes."""

    def __init__(self, kind: str, number: int):
        self.kind, self.left = kind, number

    def _moment(self, kind):
        if kind == self.kind:
            self.left -= 1
            if self.left == 0:
                os.kill(os.getpid(), signal.SIGKILL)

    def on_fit_start(self, trainer, pl_module):
        sys.addaudithook(lambda event, _: event == "os.rename" and self._moment("rename"))
        save = torch.save

        def save_in_halves(value, file):
            save(value, buffer := io.BytesIO())
            content = buffer.getvalue()
            file.write(content[: len(content) // 2])
            file.flush()
            self._moment("write")
            file.write(content[len(content) // 2 :])

        torch.save = save_in_halves

    def _hook(self, *_, **__):
        self._moment("hook")

    on_train_batch_start = on_after_backward = on_train_batch_end = _hook
    on_validation_batch_end = on_validation_end = on_train_epoch_end = _hook


class InterruptWhileOthersWait(Callback):
    def __init__(self):
        fit.settings_of = lambda *_: signal.default_int_handler(signal.SIGINT, None)  # which rank 0 alone calls


class SeeNoFileOfNode0(Callback):
    def __init__(self):
        if os.environ["NODE_RANK"] != "0":
            handover._identity = lambda path: None


class ReportShares(Callback):
    """Write what share of its parameters and optimizer moments each rank holds."""

    def on_train_batch_end(self, trainer, pl_module, *_):
        [optimizer] = trainer.optimizers
        weights = [weight for group in optimizer.param_groups for weight in group["params"]]
        tensors = weights + [optimizer.state[w][key] for w in weights for key in ("exp_avg", "exp_avg_sq")]
        held = sum((t.to_local() if hasattr(t, "to_local") else t).numel() for t in tensors)
        share = held / sum(tensor.numel() for tensor in tensors)
        Path(trainer.default_root_dir, f"share{trainer.global_rank}").write_text(f"{share} {torch.get_num_threads()}")


class ReportLoading(Callback):
    """Write by how many bytes the memory that is a rank's own, not mapped from a file, rose while the model loaded."""

    def _own_bytes(self):
        return int(Path("/proc/self/status").read_text().split("RssAnon:")[1].split()[0]) * 1024

    def setup(self, trainer, pl_module, stage):
        self.seen, self.loaded = [self._own_bytes()], threading.Event()
        threading.Thread(target=self._watch, daemon=True).start()

    def _watch(self):
        while not self.loaded.wait(0.002):
            self.seen.append(self._own_bytes())

    def on_fit_start(self, trainer, pl_module):
        self.loaded.set()
        Path(trainer.default_root_dir, f"loading{trainer.global_rank}").write_text(str(max(self.seen) - self.seen[0]))
