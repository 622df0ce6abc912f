"""Whatever goes wrong in a run gets one message, and the run can go on."""

import http.server
import re
import threading

import pytest
from support import sabotage
from support.command import stagelm
from support.data import checkpoint, staged_project

FIT = ["fit", "--config", "config.yaml", "--last_checkpoint.every_n_steps=2"]


@pytest.fixture
def project(tmp_path):
    return staged_project(tmp_path).parent


def test_out_of_memory_names_the_step_and_what_to_lower(project):
    outcome = stagelm(*FIT, sabotage.flag("AtStep", step=5, action="no memory"), cwd=project)
    outcome.refused("Out of memory at step 5", "--data.batch_size (now 8)", "--data.max_length", "last.ckpt is whole")
    assert "after step 4" in stagelm(*FIT, "--model.activation_checkpointing=true", cwd=project).ok().err


def test_a_model_that_does_not_fit_is_told_from_a_batch_that_does_not(project):
    outcome = stagelm(*FIT, f"--model.intermediate_size={1 << 50}", cwd=project)
    assert "batch_size" not in outcome.refused("Out of memory while loading", "--model.hidden_size").err


@pytest.mark.parametrize("killed", [0, 1])
def test_a_killed_rank_is_named_once(project, killed):
    flags = ["--trainer.devices=2", "--trainer.strategy=ddp"]
    kill = sabotage.flag("AtStep", step=5, action="SIGKILL", rank=killed)
    outcome = stagelm(*FIT, *flags, kill, cwd=project, ranks=2)
    said = "".join(outcome.errs)
    assert outcome.codes[1 - killed] == 1 and re.findall(r"Error: rank (\d) was killed", said) == [str(killed)]
    assert "Traceback" not in said and "frame #" not in said and checkpoint(project / "run")["global_step"] == 4


def test_ctrl_c_ends_all_ranks_while_the_first_works_alone(project):
    flags = ["--trainer.devices=2", "--trainer.strategy=ddp"]
    outcome = stagelm(*FIT, *flags, sabotage.flag("InterruptWhileOthersWait"), cwd=project, ranks=2)
    outcome.refused("The run was interrupted")


def test_a_full_disk_under_tensorboard(project):
    outcome = stagelm(*FIT, sabotage.flag("AtStep", step=5, action="fill tensorboard"), cwd=project)
    assert "Exception" not in outcome.refused("No space left on device", "run the same command").err
    assert checkpoint(project / "run")["global_step"] == 4


def test_slow_steps_are_shown_off_a_terminal(project, monkeypatch):
    monkeypatch.setattr("stagelm.progress.LINE_SECONDS", 0)
    err = stagelm(*FIT, "--trainer.max_steps=3", "--data.cache_dir=cache", cwd=project).ok().err
    assert re.findall(r"step (\d)/3", err) == ["1", "2", "3"]
    assert "Validating: batch 1" in err and "Tokenising first.jsonl: 17 rows so far" in err


class Hub(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        status, code = (401, "GatedRepo") if "gated" in self.path else (404, "RepoNotFound")
        self.send_response(status)
        self.send_header("X-Error-Code", code)
        self.send_header("Content-Length", "0")
        self.end_headers()

    do_GET = do_HEAD

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(monkeypatch):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", address)
        template = address + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr("huggingface_hub.constants.HUGGINGFACE_CO_URL_TEMPLATE", template)
        yield
        server.shutdown()


@pytest.mark.parametrize(("name", "words"), [("a/gated", "Ask for access"), ("a/absent", "Check the name")])
def test_a_gated_or_missing_model_gets_its_remedy(project, hub, name, words):
    for command in (
        ["generate", name, "--prompt=a"],
        ["fit", "--config=lora", f"--model.base={name}", "--data.train=first.jsonl"],
        ["inspect", "first.jsonl", f"--tokenizer={name}"],
    ):
        stagelm(*command, cwd=project).refused(name, words, "hf auth login")
