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
WISHES = {"music": "play {} for me", "weather": "will it rain in {}", "travel": "book a train to {}"}


def take_the_tour(folder, python, variables):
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
    env = {name: value for name, value in os.environ.items() if name not in ("OMP_NUM_THREADS", "GLOO_SOCKET_IFNAME")}
    script = shutil.copy(tour.__file__, folder)
    subprocess.run([*python, Path(script).name], cwd=folder, env=env | variables, stdin=subprocess.DEVNULL, check=True)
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


@pytest.mark.parametrize("platform", SITES)
def test_the_wheel_trains_and_answers_as_it_does_here(platform, tmp_path, request):
    python, variables = getattr(platforms, platform)()
    install_the_wheel(ROOT / ".venv/programs" / platform / SITES[platform], tmp_path)
    there, here = take_the_tour(tmp_path / "tour", python, variables), request.getfixturevalue("here")
    assert (there / "threads.out").read_text() == "2"
    for run, tolerance in {"tiny": 1e-4, "lora": 1e-4, "classifier": 1e-4, "int8": 1e-2}.items():
        pairs = zip(history(here / "runs" / run), history(there / "runs" / run), strict=True)
        gap = max(abs(ours[name] - theirs[name]) for ours, theirs in pairs for name in ("train_loss", "valid_loss"))
        print(f"{platform}, {run}: the losses differ by {gap:.1e}")
        assert gap <= tolerance
    for run in ("tiny", "lora"):
        ours, theirs = (read_jsonl((tour / f"{run}-answers.out").read_text()) for tour in (here, there))
        assert ours == theirs != []
    decided = read_jsonl((there / "classifier-answers.out").read_text())
    assert [row["answers"]["label"]["answer"] for row in decided] == list(WISHES)
    kept = [sorted(path.name for path in (tour / "runs/tiny/checkpoints").iterdir()) for tour in (here, there)]
    assert kept[0] == kept[1]
