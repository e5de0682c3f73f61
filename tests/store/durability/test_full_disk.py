"""The operating system itself refuses to write."""

import os
import shutil
import subprocess
import sys
import tempfile
import textwrap

import spillcache
from tests.store.durability import writer
from tests.store.durability.disk import files_of
from tests.support import ROOT, run_python

# A mount in a namespace of its own goes when its process does.
ON_TMPFS = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o size=16m tmpfs "$0" && exec "$@"']
FULL_DISK = """
    import errno, os, resource, sys, warnings
    import pytest, spillcache
    from tests.store.durability import writer

    folder, how = sys.argv[1:]
    path = f"{folder}/preds.zarr"
    warnings.filterwarnings("ignore", "spilling to .* in memory")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)

    def take_space():
        if how == "tmpfs":
            space = os.statvfs(folder)
            with open(f"{folder}/ballast", "wb") as ballast:
                ballast.write(bytes(space.f_bavail * space.f_frsize - 20_000))
        else:
            resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))

    def free_space():
        if how == "tmpfs":
            os.unlink(f"{folder}/ballast")
        else:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    cache = writer.resume(path, checkpoint_s=None)
    writer.fill(cache, 5)
    cache.flush()
    take_space()
    with pytest.raises(spillcache.WriteError, match="120 samples") as raised:
        writer.fill(cache, 100)
    assert raised.value.errno == (errno.ENOSPC if how == "tmpfs" else errno.EFBIG)
    assert path in str(raised.value) and os.strerror(raised.value.errno) in str(raised.value)
    accepted = cache.num_batches
    assert accepted > 5
    for call in cache.flush, cache.close, lambda: cache.append(writer.batch(accepted)):
        with pytest.raises(spillcache.WriteError):
            call()
    writer.assert_unbroken(cache.view(), accepted)
    writer.assert_unbroken(spillcache.open(path, partial=True), 5)

    free_space()
    cache.flush()
    writer.assert_unbroken(spillcache.open(path, partial=True), accepted)

    take_space()
    with pytest.raises(ZeroDivisionError), warnings.catch_warnings(action="ignore"), cache:
        writer.fill(cache, accepted + 1)
        1 / 0
    writer.assert_unbroken(spillcache.open(path, partial=True), accepted)

    free_space()
    with writer.resume(path) as cache:
        writer.fill(cache, 40)
    writer.assert_unbroken(spillcache.open(path), 40)
    assert spillcache.verify(path) == []
"""


def can_mount(folder):
    return (
        shutil.which("unshare")
        and not subprocess.run([*ON_TMPFS, folder, "true"], capture_output=True).returncode
    )


def test_a_full_disk_loses_nothing_and_the_run_goes_on_once_there_is_space(tmp_path):
    ways = {"RLIMIT_FSIZE": []} | ({"tmpfs": [*ON_TMPFS, tmp_path]} if can_mount(tmp_path) else {})
    for how, prefix in ways.items():
        command = [*prefix, sys.executable, "-W", "error", "-c", textwrap.dedent(FULL_DISK), tmp_path, how]
        done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=120)
        assert done.returncode == 0, done.stderr
    print(f"\nfull disks: {', '.join(ways)}")


def test_a_read_only_folder_can_be_read_and_refuses_writers():
    code = """
        import errno, pytest
        with writer.resume(path) as cache:
            writer.fill(cache, 8)
        writer.assert_unbroken(spillcache.open(path), 8)  # imports what reading needs, while we may
        spillcache.verify(path)
        writer.say("written")
        sys.stdin.readline()
        if os.getuid() == 0:  # root may write anywhere
            os.setuid(65534)
        writer.assert_unbroken(spillcache.open(path), 8)
        assert spillcache.verify(path) == []
        for target, mode in (path, "a"), (path, "w"), (f"{path}-new", "x"):
            with pytest.raises(spillcache.WriteError, match=target) as raised:
                spillcache.SpillCache(target, mode=mode)
            assert raised.value.errno == errno.EACCES
        with pytest.raises(OSError, match=path):
            spillcache.remove(path)
    """
    # pytest's own folders are closed to other users.
    with tempfile.TemporaryDirectory() as folder, writer.started(code, f"{folder}/preds.zarr") as process:
        assert process.stdout.readline(), process.stderr.read()
        before = files_of(folder)
        for name, data in before.items():
            os.chmod(f"{folder}/{name}", 0o555 if data is None else 0o444)
        _, errors = process.communicate("\n", timeout=60)
        assert process.returncode == 0, errors
        assert files_of(folder) == before


def test_retries_leave_no_holes_in_the_shard(path):
    code = """
        import contextlib, resource, sys, numpy as np, spillcache
        rows = np.ones((1000, 1000), "f4")
        with spillcache.SpillCache(sys.argv[1], budget_gb=0.1, compression="none") as cache:
            cache.append(np.vstack([rows, rows]))
            resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, -1))
            for _ in range(20):
                with contextlib.suppress(spillcache.WriteError):
                    cache.flush()
                    sys.exit("the limit did not bite")
            resource.setrlimit(resource.RLIMIT_FSIZE, (-1, -1))
    """
    run_python(code, path)
    assert (path / "output/c.0.0").stat().st_size < 9e6
    assert spillcache.open(path)["output"].sum() == 2e6
