"""The commands of docs/devices.md for several nodes, on two hosts that share no folder but the run's."""

import re
import shutil
import sys
import time

import pytest
from support import sabotage, stores
from support.command import wait_for
from support.data import largest_difference, result_weights
from support.hosts import ADDRESSES, two_hosts

pytestmark = pytest.mark.system

ELASTIC = ["--nnodes=1:2", "--max-restarts=3", "--rdzv-backend=c10d", "--rdzv-endpoint=node0:29400", "--rdzv-id=mine"]
SAVING = "--last_checkpoint.every_n_steps=2"


def fixed(number, processes=1):
    meeting = ["--nnodes=2", f"--node-rank={number}", "--master-addr=node0", "--master-port=29500"]
    return [*meeting, f"--nproc-per-node={processes}"]


@pytest.fixture
def hosts(tmp_path, project):
    with two_hosts(tmp_path, project) as hosts:
        yield hosts


def assert_ends_as(nodes, hosts, run, alone):
    assert [node.wait(240) for node in nodes] == [0] * len(nodes), hosts.log(0) + hosts.log(1)
    difference = largest_difference(result_weights(run), result_weights(alone))
    print(f"The weights differ from one process's by {difference:.1e}")
    assert difference <= 1e-5


@pytest.mark.parametrize(("strategy", "processes"), [("ddp", 1), ("fsdp", 2)])
def test_two_hosts_give_the_model_of_one_process(hosts, tmp_path, alone, strategy, processes):
    flags = [f"--run_dir={tmp_path}/run", f"--trainer.strategy={strategy}"]
    assert_ends_as([hosts.torchrun(n, fixed(n, processes), *flags) for n in (0, 1)], hosts, tmp_path / "run", alone)
    assert f"on {2 * processes} x cpu" in hosts.log(0) and "Training" not in hosts.log(1)


@pytest.mark.parametrize(("strategy", "dead"), [("ddp", 0), ("fsdp", 1)])
def test_when_a_host_loses_power_the_other_exits_and_the_run_resumes(hosts, tmp_path, alone, strategy, dead):
    flags = [f"--run_dir={tmp_path}/run", f"--trainer.strategy={strategy}", SAVING]
    pause = sabotage.flag("AtStep", step=9, action="wait", rank=dead)
    nodes = [hosts.torchrun(n, fixed(n), *flags, pause) for n in (0, 1)]
    wait_for((tmp_path / f"home{dead}/waiting").exists)
    hosts.lose_power(dead)
    began = time.monotonic()
    assert nodes[1 - dead].wait(60) != 0
    print(f"The other host exited after {time.monotonic() - began:.0f} s")
    assert f"Error: rank {dead} was killed, or its node no longer answers" in hosts.log(1 - dead)
    hosts.restore_power(dead)
    assert_ends_as([hosts.torchrun(n, fixed(n), *flags) for n in (0, 1)], hosts, tmp_path / "run", alone)
    assert "after step 8" in hosts.log(0)


def test_a_mistake_on_one_host_ends_the_other(hosts, tmp_path):
    (tmp_path / "home1/config.yaml").unlink()
    nodes = [hosts.torchrun(n, fixed(n), f"--run_dir={tmp_path}/run") for n in (0, 1)]
    assert all(node.wait(90) for node in nodes)
    assert all(re.search("Error: .*config.yaml", hosts.log(n)) for n in (0, 1))


def test_torchrun_restarts_both_hosts_after_a_process_is_killed(hosts, tmp_path, alone):
    kill = sabotage.flag("AtStep", step=9, action="SIGKILL", rank=1, once=True)
    flags = [f"--run_dir={tmp_path}/run", "--trainer.strategy=ddp", SAVING, kill]
    assert_ends_as([hosts.torchrun(n, ELASTIC, *flags) for n in (0, 1)], hosts, tmp_path / "run", alone)
    assert hosts.log(0).count("on 2 x cpu") == 2 and "after step 8" in hosts.log(0)


def test_torchrun_goes_on_with_fewer_hosts(hosts, tmp_path, alone):
    pause = sabotage.flag("AtStep", step=9, action="wait", rank=1)
    flags = [f"--run_dir={tmp_path}/run", "--trainer.strategy=fsdp", SAVING, pause]
    nodes = [hosts.torchrun(n, ELASTIC, *flags) for n in (0, 1)]
    wait_for((tmp_path / "home1/waiting").exists)
    hosts.lose_power(1)
    assert_ends_as(nodes[:1], hosts, tmp_path / "run", alone)
    assert all(words in hosts.log(0) for words in ("on 2 x cpu", "no longer answers", "after step 8", "on 1 x cpu"))


def test_with_a_bucket_the_hosts_share_no_folder(hosts, tmp_path, alone):
    address = f"{ADDRESSES[0]}:9000"
    env = stores.minio_environment(address)
    hosts.start(0, *stores.minio_command(tmp_path / "minio", address), env=env)
    flags = ["--run_dir=s3://bucket/run", "--trainer.strategy=fsdp", SAVING]
    stop = sabotage.flag("AtStep", step=8, action="SIGTERM", rank=1)
    assert all(node.wait(240) for node in [hosts.torchrun(n, fixed(n), *flags, stop, env=env) for n in (0, 1)])
    for number in (0, 1):
        shutil.rmtree(tmp_path / f"home{number}/cache")
    nodes = [hosts.torchrun(n, fixed(n), *flags, env=env) for n in (0, 1)]
    assert [node.wait(240) for node in nodes] == [0, 0], hosts.log(0) + hosts.log(1)
    export = [sys.executable, "-m", "stagelm", "export", "s3://bucket/run", f"--output={tmp_path}/run/model"]
    assert_ends_as([hosts.start(1, *export, env=env)], hosts, tmp_path / "run", alone)
    assert "after step 8" in hosts.log(0)
