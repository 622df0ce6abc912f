import gc
import os
import tempfile
from collections import Counter

import pytest
from filelock import FileLock
from hypothesis import HealthCheck, settings

os.environ["STAGELM_CACHE"] = (_cache := tempfile.TemporaryDirectory(prefix="stagelm-tests-")).name
os.environ["TORCH_CPP_LOG_LEVEL"] = "ERROR"  # as the command sets it, before PyTorch is imported
os.environ["OMP_NUM_THREADS"] = "1"  # the tests themselves run in parallel
os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if os.uname().sysname == "Darwin" else "lo"
os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("STAGELM_TEST_GPUS", "")

settings.register_profile(
    "quick", derandomize=True, deadline=None, max_examples=60, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")


def pytest_addoption(parser):
    parser.addoption("--kills", type=int, default=6, help="at how many seeded moments to kill a run")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """What is imported stays for good, so the garbage collector need never walk through it."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.set_threshold(20_000)
        gc.enable()


def pytest_collection_modifyitems(items):
    """The slowest files first, so that no worker is left alone with one at the end."""
    names = """strategies export micro_batches lora tune encoders safe_defaults policies media examples dtypes functions
    fit serving training_more resume families audio right_reading masks drafts loading folds"""
    slowest = [f"test_{name}.py" for name in names.split()]
    items.sort(key=lambda item: slowest.index(item.path.name) if item.path.name in slowest else len(slowest))


def pytest_terminal_summary(terminalreporter):
    """Each reason says how to run those tests."""
    reasons = Counter(
        report.longrepr[2].removeprefix("Skipped: ") for report in terminalreporter.stats.get("skipped", ())
    )
    if reasons:
        terminalreporter.line("Skipped: " + "; ".join(f"{count} since {reason}" for reason, count in reasons.items()))


@pytest.fixture(autouse=True)
def _no_leftover_seed(monkeypatch):
    monkeypatch.setenv("PL_GLOBAL_SEED", "0")


@pytest.fixture(scope="session")
def tokenizer():
    """One token a byte, so that a test can count tokens by eye."""
    from stagelm.encoding.training import train_hybrid

    return train_hybrid(["日本語"], 300)


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """A folder with a config, its data, and the finished run of a model that has learned to reverse three letters."""
    from support.command import stagelm
    from support.data import reversing_project

    own = tmp_path_factory.getbasetemp()
    folder = (own.parent if "PYTEST_XDIST_WORKER" in os.environ else own) / "trained"  # one for all workers
    with FileLock(f"{folder}.lock"):
        if not (folder / "fit.err").exists():
            folder.mkdir()
            reversing_project(folder)
            outcome = stagelm("fit", "--config", "config.yaml", cwd=folder).ok()
            (folder / "fit.out").write_text(outcome.out)
            (folder / "fit.err").write_text(outcome.err)
    return folder
