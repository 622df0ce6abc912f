"""The wheel on aarch64 under QEMU, and on Windows under Wine, beside this machine."""

import csv
import os
import random
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download
from support import platforms, tour
from support.data import history, read_jsonl, write_jsonl

pytestmark = pytest.mark.system

ROOT = Path(__file__).parents[2]
SITES = {"aarch64": "lib/python3.11/site-packages", "windows": "Lib/site-packages"}
OF_THE_TESTS = ("OMP_NUM_THREADS", "GLOO_SOCKET_IFNAME", "PYTHONDONTWRITEBYTECODE")
WISHES = {"music": "play {} for me", "weather": "will it rain in {}", "travel": "book a train to {}"}


def take_the_tour(folder, python, variables, precision="32-true"):
    folder.mkdir()
    draw = random.Random(0)
    words = ["".join(draw.choices("abcdé", k=draw.randint(2, 6))) for _ in range(36)]
    for name, part in (("train", words[:32]), ("valid", words[32:])):
        write_jsonl(folder / f"{name}.jsonl", [{"prompt": word, "answer": word[::-1]} for word in part])
    for name, places in (("labels", ["Zürich", "Lima", "Oslo", "Perth"]), ("new", ["Kraków"])):
        with (folder / f"{name}.csv").open("w", encoding="utf-8") as file:
            rows = [(wish.format(place), label) for label, wish in WISHES.items() for place in places]
            csv.writer(file).writerows([("text", "label"), *rows])
    encoder = snapshot_download("sentence-transformers/all-MiniLM-L6-v2", allow_patterns=["*.json", "*.safetensors"])
    shutil.copytree(encoder, folder / "encoder")
    env = {name: value for name, value in os.environ.items() if name not in OF_THE_TESTS}
    shutil.copy(tour.__file__, folder)
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}  # Wine needs pipes
    with subprocess.Popen([*python, "tour.py", precision], cwd=folder, env=env | variables, **streams) as process:
        for line in process.stdout:
            print(line.decode().rstrip(), flush=True)
    assert process.returncode == 0
    return folder


@pytest.fixture(scope="module")
def here(tmp_path_factory):
    return take_the_tour(tmp_path_factory.mktemp("here") / "tour", [sys.executable], {})


def install_the_wheel(site, scratch):
    """Files that are as they were stay, and so do the kernels that were compiled from them."""
    build = [sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "--no-build-isolation", "-w", scratch]
    source = shutil.copytree(ROOT, scratch / "source", symlinks=True, ignore=shutil.ignore_patterns(".*", "build"))
    subprocess.run([*build, source], check=True)
    with zipfile.ZipFile(*scratch.glob("*.whl")) as wheel:
        for name in wheel.namelist():
            if not (site / name).exists() or (site / name).read_bytes() != wheel.read(name):
                wheel.extract(name, site)


def assert_losses_agree(here, there, tolerance):
    """Unlike an x86, an ARM does not round the inputs of int8 layers."""
    for run in ("tiny", "lora", "classifier", "int8"):
        pairs = zip(history(here / "runs" / run), history(there / "runs" / run), strict=True)
        gap = max(abs(ours[name] - theirs[name]) for ours, theirs in pairs for name in ("train_loss", "valid_loss"))
        print(f"{run}: the losses differ by {gap:.1e}")
        assert gap <= (max(tolerance, 1e-2) if run == "int8" else tolerance)


def test_an_arm_with_bf16_takes_it_and_learns_the_same(tmp_path, request):
    python, variables = platforms.aarch64("max,sve=off,sme=off,pauth=off")
    install_the_wheel(ROOT / ".venv/programs/aarch64" / SITES["aarch64"], tmp_path)
    there = take_the_tour(tmp_path / "tour", python, variables, precision="null")
    assert (there / "machine.out").read_text() == "2 threads, bf16-mixed"
    assert_losses_agree(request.getfixturevalue("here"), there, 3e-2)


@pytest.mark.parametrize("platform", SITES)
def test_the_wheel_trains_and_answers_as_it_does_here(platform, tmp_path, request):
    python, variables = getattr(platforms, platform)()
    install_the_wheel(ROOT / ".venv/programs" / platform / SITES[platform], tmp_path)
    there, here = take_the_tour(tmp_path / "tour", python, variables), request.getfixturevalue("here")
    assert (there / "machine.out").read_text().startswith("2 threads")
    assert_losses_agree(here, there, 1e-4)
    for run in ("tiny", "lora"):
        ours, theirs = (read_jsonl((tour / f"{run}-answers.out").read_text()) for tour in (here, there))
        assert ours == theirs != []
    decided = read_jsonl((there / "classifier-answers.out").read_text())
    assert [row["answers"]["label"]["choice"] for row in decided] == list(WISHES)
    kept = [sorted(path.name for path in (tour / "runs/tiny/checkpoints").iterdir()) for tour in (here, there)]
    assert kept[0] == kept[1]
