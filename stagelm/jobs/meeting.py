"""Before they form a process group, the ranks each connect to rank 0. That settles three things.

- The interface that leads to it. Gloo would go by the host's name, which on Debian stands for loopback.
- A prefix for the store. torchrun keeps that over restarts, with the addresses of processes that have died.
- Whether a rank is still there. The kernels keep the connection alive, however busy their processes are.
"""

import os
import secrets
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from ipaddress import ip_address
from typing import Self

import psutil
import torch.distributed as dist
from lightning.pytorch.plugins.environments import ClusterEnvironment

from stagelm.errors import StagelmError, printable
from stagelm.patching import replaced

_PATIENCE = timedelta(minutes=5)  # imports from a cold network drive can take minutes
_INVITATION = "stagelm/invitation"
_GREETING_SECONDS, _RETRY_SECONDS = 10, 0.05
# A host that has not answered for 30 seconds is gone. Each system has some of these.
_KEEPALIVE = {"TCP_KEEPIDLE": 10, "TCP_KEEPALIVE": 10, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 4, "TCP_USER_TIMEOUT": 30_000}


class Link:
    """Lines of text between rank 0 and another."""

    def __init__(self, connection: socket.socket) -> None:
        self.socket, self._lines = connection, connection.makefile("rb")
        self.own_address: str = connection.getsockname()[0].removeprefix("::ffff:")
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name in (name for name in _KEEPALIVE if hasattr(socket, name)):
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), _KEEPALIVE[name])

    def send(self, line: str) -> None:
        with suppress(OSError):  # whoever receives learns of it
            self.socket.sendall(f"{line}\n".encode())

    def receive(self, seconds: float | None = None) -> str:
        """Empty if the other end has gone."""
        try:
            self.socket.settimeout(seconds)
            return self._lines.readline(1 << 20).decode(errors="replace").strip()
        except OSError:
            return ""


@dataclass(frozen=True)
class Meeting:
    rank: int
    links: dict[int, Link]  # by the rank at the other end
    store: dist.Store

    @classmethod
    def of(cls, environment: ClusterEnvironment, rank: int, world_size: int) -> Self:
        host, port = environment.main_address, environment.main_port
        os.environ.update(MASTER_ADDR=host, MASTER_PORT=str(port))
        try:
            store, _, _ = next(dist.rendezvous("env://", rank, world_size, timeout=_PATIENCE))
            token, links, address = _join(store, host, rank) if rank else _invite(store, host, world_size)
        except (RuntimeError, OSError) as error:
            cause = printable(str(error).splitlines()[0], 200)
            raise StagelmError(
                f"The {world_size} ranks did not all meet at {host}:{port} ({cause}). Check that each node has "
                "started, and can reach any port of that host."
            ) from error
        if not ip_address(address).is_loopback:
            for name, entries in psutil.net_if_addrs().items():
                if any(entry.address == address for entry in entries):
                    os.environ.setdefault("GLOO_SOCKET_IFNAME", name)
        return cls(rank, links, dist.PrefixStore(token, store))

    @contextmanager
    def forming_the_group(self) -> Iterator[None]:
        """Around a strategy's setup, which takes no store."""
        with replaced(dist, "init_process_group", partial(dist.init_process_group, store=self.store)):
            yield


def _invite(store: dist.Store, host: str, world_size: int) -> tuple[str, dict[int, Link], str]:
    token, links = secrets.token_hex(), dict[int, Link]()
    family = socket.getaddrinfo(host, None)[0][0]
    is_dual = host != "127.0.0.1" and socket.has_dualstack_ipv6()
    place = (host if host == "127.0.0.1" else "", 0)
    with socket.create_server(
        place, family=socket.AF_INET6 if is_dual else family, backlog=world_size, dualstack_ipv6=is_dual
    ) as server:
        server.settimeout(_PATIENCE.total_seconds())
        store.set(_INVITATION, f"{token} {server.getsockname()[1]}")
        while len(links) < world_size - 1:
            link = Link(server.accept()[0])
            given, _, rank = link.receive(_GREETING_SECONDS).partition(" ")
            if given == token:
                links[int(rank)] = link
            else:
                link.socket.shutdown(socket.SHUT_RDWR)
    seen_as = [link.own_address for link in links.values() if not ip_address(link.own_address).is_loopback]
    address = seen_as[0] if seen_as else "127.0.0.1"
    for link in links.values():
        link.send(f"{token} {address}")
    return token, links, address


def _join(store: dist.Store, host: str, rank: int) -> tuple[str, dict[int, Link], str]:
    """An invitation from before a restart leads nowhere, so it is read again."""
    deadline = time.monotonic() + _PATIENCE.total_seconds()
    while time.monotonic() < deadline:
        token, port = store.get(_INVITATION).decode().split()
        with suppress(OSError):
            link = Link(socket.create_connection((host, int(port)), _GREETING_SECONDS))
            link.send(f"{token} {rank}")
            confirmed, _, address = link.receive(_PATIENCE.total_seconds()).partition(" ")
            if confirmed == token and address:
                return token, {0: link}, address if ip_address(link.own_address).is_loopback else link.own_address
        time.sleep(_RETRY_SECONDS)
    raise TimeoutError("rank 0 does not answer")
