"""Two hosts on this machine: network namespaces joined by a veth pair, each with its own name and home folder.

As on Debian, a host's own name resolves to loopback.
"""

import os
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

ADDRESSES = ["10.77.0.1", "10.77.0.2"]

_TESTS = Path(__file__).parents[1]


def _ip(*arguments):
    return subprocess.run(["ip", *arguments], check=True, capture_output=True, text=True).stdout


class Hosts:
    def __init__(self, folder, project):
        self.folder, self.home = folder, folder / "home"  # on each host, `home` shows that host's own folder
        self.names = [f"stagelm-{os.getpid()}-{number}" for number in (0, 1)]
        self.home.mkdir()
        for number in (0, 1):
            (shutil.copytree(project, folder / f"home{number}") / "tmp").mkdir()
            lines = ["127.0.0.1 localhost", f"127.0.1.1 node{number}", f"{ADDRESSES[1 - number]} node{1 - number}"]
            (folder / f"hosts{number}").write_text("\n".join(lines) + "\n")

    def start(self, number, *command, env=None):
        """Its output goes to `log`."""
        script = f'hostname node{number} && mount --bind "$0" /etc/hosts && mount --bind "$1" "$2" && cd "$2"'
        places = [self.folder / f"hosts{number}", self.folder / f"home{number}", self.home]
        inside = ["unshare", "--uts", "--mount", "sh", "-c", f'{script} && shift 2 && exec "$@"', *places, *command]
        own = {"STAGELM_CACHE": f"{self.home}/cache", "TMPDIR": f"{self.home}/tmp", "PYTHONPATH": str(_TESTS)}
        variables = {name: value for name, value in os.environ.items() if name != "GLOO_SOCKET_IFNAME"}
        with (self.folder / f"log{number}").open("a") as log:
            argv = ["ip", "netns", "exec", self.names[number], *map(str, inside)]
            return subprocess.Popen(argv, env=variables | own | (env or {}), stdout=log, stderr=log)

    def torchrun(self, number, meeting, *flags, env=None):
        fit = ["-m", "stagelm", "fit", "--config=config.yaml", *flags]
        return self.start(number, sys.executable, "-m", "torch.distributed.run", *meeting, *fit, env=env)

    def log(self, number):
        return (self.folder / f"log{number}").read_text()

    def lose_power(self, number):
        """The other host is told nothing: no connection is closed."""
        _ip("-n", self.names[number], "link", "set", "wire", "down")
        self.kill(number)

    def restore_power(self, number):
        _ip("-n", self.names[number], "link", "set", "wire", "up")

    def kill(self, number):
        for pid in _ip("netns", "pids", self.names[number]).split():
            with suppress(ProcessLookupError):
                os.kill(int(pid), signal.SIGKILL)


@contextmanager
def two_hosts(folder, project):
    if not (shutil.which("ip") and os.geteuid() == 0):
        pytest.skip("network namespaces need root and iproute2")
    hosts = Hosts(folder, project)
    for name in hosts.names:
        _ip("netns", "add", name)
    try:
        _ip("-n", hosts.names[0], "link", "add", "wire", "type", "veth", "peer", "wire", "netns", hosts.names[1])
        for name, address in zip(hosts.names, ADDRESSES, strict=True):
            _ip("-n", name, "address", "add", f"{address}/24", "dev", "wire")
            for interface in ("lo", "wire"):
                _ip("-n", name, "link", "set", interface, "up")
        yield hosts
    finally:
        for number, name in enumerate(hosts.names):
            hosts.kill(number)
            _ip("netns", "delete", name)
