"""SeaweedFS, a real S3 server, on loopback. Its `weed` must be on the path."""

import contextlib
import os
import socket
import subprocess
import tempfile
import time

import obstore.exceptions
import obstore.store

KEY = "made-up"
BUCKET = "lab"  # every bucket takes volumes of its own, so there is one
_SERVICES = ("master", "volume", "filer", "s3")


def options_for(endpoint):
    """Explicit credentials and endpoint keep a client from looking for any other host."""
    return {"endpoint": endpoint, "access_key_id": KEY, "secret_access_key": KEY, "region": "us-east-1"}


def _free_ports(names):
    with contextlib.ExitStack() as held:
        return {n: held.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for n in names}


def _wait_for(endpoint, process):
    """Its port opens long before it can store anything."""
    impatient = {
        "client_options": {"allow_http": True, "timeout": "3s"},
        "retry_config": {"max_retries": 0},
    }
    store, deadline = obstore.store.S3Store(BUCKET, **options_for(endpoint), **impatient), time.time() + 120
    while True:
        try:
            store.put("ready", b"x" * 100_000)  # the first put makes the bucket
            return
        except (obstore.exceptions.BaseError, OSError):
            if process.poll() is not None or time.time() > deadline:
                raise
            time.sleep(0.5)


@contextlib.contextmanager
def running(parent=None):
    """Gives the endpoint of a new server, whose files are in a temporary folder within `parent`."""
    ports = _free_ports([f"{service}.port{kind}" for service in _SERVICES for kind in ("", ".grpc")])
    with tempfile.TemporaryDirectory(dir=parent) as folder, open(f"{folder}/log", "w") as log:
        command = [
            *("weed", "server", f"-dir={folder}", "-ip=127.0.0.1", "-ip.bind=127.0.0.1"),
            *("-master.telemetry=false", "-master.volumeSizeLimitMB=1024", "-volume.max=32"),
            *("-s3", "-s3.port.iceberg=0", *(f"-{name}={port}" for name, port in ports.items())),
        ]
        env = os.environ | {"AWS_ACCESS_KEY_ID": KEY, "AWS_SECRET_ACCESS_KEY": KEY}
        with subprocess.Popen(command, cwd=folder, env=env, stdout=log, stderr=log) as process:
            try:
                _wait_for(endpoint := f"http://127.0.0.1:{ports['s3.port']}", process)
                yield endpoint
            finally:
                process.kill()
