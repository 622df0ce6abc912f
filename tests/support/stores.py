"""Stores for tests: one in memory that fails on request, and a real MinIO."""

import os
import shutil
import subprocess
import urllib.request
from contextlib import contextmanager, suppress
from typing import ClassVar

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem

from support.command import free_port, wait_for

SECRET = "a-secret-of-the-tests"


class Flaky(MemoryFileSystem):
    """As an object store. After `writes_left` more changes it is down."""

    protocol, async_impl = "flaky", True
    store: ClassVar[dict] = {}
    pseudo_dirs: ClassVar[list] = [""]
    writes_left, calls = None, 0

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("flaky://"))

    def _called(self, writes=0):
        Flaky.calls += 1
        if Flaky.writes_left is not None:
            if Flaky.writes_left <= 0:
                raise ConnectionError("it is down")
            Flaky.writes_left -= writes

    def ls(self, *args, **kwargs):
        self._called()
        return super().ls(*args, **kwargs)

    def _open(self, path, mode="rb", *args, **kwargs):
        self._called(writes="w" in mode)
        return super()._open(path, mode, *args, **kwargs)

    def pipe_file(self, path, value, **_):
        with self._open(path, "wb") as file:
            file.write(value)
        file.commit()

    def put_file(self, source, path, **_):
        with open(source, "rb") as file:  # noqa: PTH123
            self.pipe_file(path, file.read())

    def cp_file(self, source, path, **_):
        self.pipe_file(path, self.cat_file(source))

    def rm_file(self, path):
        self._called(writes=1)
        if self.store.pop(self._strip_protocol(path), None) is None:
            raise FileNotFoundError(path)


fsspec.register_implementation("flaky", Flaky)


def minio_command(folder, address):
    if not shutil.which("minio"):
        pytest.skip("MinIO is not on the PATH: make test-programs")
    (folder / "bucket").mkdir(parents=True, exist_ok=True)
    return ["minio", "server", "--quiet", "--address", address, "--config-dir", folder / ".config", folder]


def minio_environment(address):
    """For the server and its clients."""
    server = {"MINIO_ROOT_USER": "tests", "MINIO_ROOT_PASSWORD": SECRET, "MINIO_BROWSER": "off", "MINIO_UPDATE": "off"}
    client = {"AWS_ACCESS_KEY_ID": "tests", "AWS_SECRET_ACCESS_KEY": SECRET, "AWS_ENDPOINT_URL": f"http://{address}"}
    return server | client | {"AWS_EC2_METADATA_DISABLED": "true", "no_proxy": "*"}


@contextmanager
def minio(folder):
    """Yields the variables by which s3://bucket is found."""
    address = f"127.0.0.1:{free_port()}"

    def is_ready():
        with suppress(OSError):
            return urllib.request.urlopen(f"http://{address}/minio/health/cluster").status == 200

    command, variables = minio_command(folder, address), minio_environment(address)
    with subprocess.Popen(command, env=os.environ | variables, stderr=subprocess.DEVNULL) as server:
        try:
            wait_for(is_ready, 60)
            yield variables
        finally:
            server.kill()
