"""Whole caches, through the kernel: who can read them, and what is left to numcodecs."""

import json
import os

import ml_dtypes
import numpy as np
import psutil
import pytest
import zarr
from numcodecs import blosc

import spillcache
from spillcache import Field
from spillcache._base import kernel
from tests.store.format.test_stock_readers import with_tensorstore, with_zarr, write
from tests.support import assert_same_bits, files_in

_rng = np.random.default_rng(0)
_HIDDEN = _rng.standard_normal((700, 385), np.float32)
FIELDS = {
    "hidden": _HIDDEN,
    "half": _HIDDEN.astype(np.float16),
    "brain": _HIDDEN.astype(ml_dtypes.bfloat16),
    "logits": 3 * _rng.standard_normal((5, 70_001), np.float32) - 90,
    "raw": _rng.integers(9, size=(700, 33)),
}


pytestmark = pytest.mark.usefixtures("_kernel_in_use")


def write_all(path):
    options = {key: Field(per_sample=False, compression="none" if key == "raw" else "fast") for key in FIELDS}
    write(path, FIELDS, fields=options)


def with_zarrs(path, name):
    pipeline = {"codec_pipeline.path": "zarrs.ZarrsCodecPipeline", "codec_pipeline.strict": True}
    with zarr.config.set(pipeline):
        return with_zarr(path, name)


@pytest.mark.parametrize("read", [with_zarr, with_zarrs, with_tensorstore])
def test_other_libraries_read_what_the_kernel_wrote(path, read):
    write_all(path)
    if read is not with_tensorstore:  # zarr has no bfloat16, so it is given the same frames as integers
        document = path / "brain/zarr.json"
        document.write_text(
            json.dumps(json.loads(document.read_text()) | {"data_type": "uint16", "fill_value": 0})
        )
    for key, values in FIELDS.items():
        assert_same_bits(read(path, key).view(values.dtype), values)


@pytest.mark.parametrize("writes", [True, False], ids=["kernel writes", "numcodecs writes"])
@pytest.mark.parametrize("reads", [True, False], ids=["kernel reads", "numcodecs reads"])
def test_each_side_reads_what_the_other_wrote(path, monkeypatch, writes, reads):
    calls, decompress = [], blosc.decompress
    monkeypatch.setattr(blosc, "decompress", lambda *args: calls.append(1) or decompress(*args))
    monkeypatch.setattr(kernel, "IN_USE", writes)
    write_all(path)
    monkeypatch.setattr(kernel, "IN_USE", reads)
    view = spillcache.open(path)
    calls.clear()
    for key, values in FIELDS.items():
        for index in (np.s_[:], 3, [4, 0, 4], np.s_[1::2, 5:300], np.s_[:, 7]):
            assert_same_bits(view[key][index], values[index])
    assert not (reads and writes and calls)
    assert reads or calls


@pytest.mark.parametrize("kind", ["hidden", "relu"])
def test_the_kernel_writes_unless_numcodecs_compresses_clearly_better(tmp_path, monkeypatch, kind):
    values = _HIDDEN if kind == "hidden" else np.maximum(_HIDDEN - 1, 0)
    shards = []
    for in_use in (True, False):
        monkeypatch.setattr(kernel, "IN_USE", in_use)
        write(tmp_path / str(in_use), {"x": values}, fields={"x": Field(chunks=(40, 385))})
        shards.append(files_in(tmp_path / str(in_use))[tmp_path / str(in_use) / "x/c.0.0"])
    assert (shards[0] == shards[1]) == (kind == "relu")
    assert shards[0] <= 1.04 * shards[1]


def test_a_read_that_fails_in_the_kernel_is_an_error_that_names_the_file(path):
    write_all(path)
    hidden = spillcache.open(path)["hidden"]
    hidden[0]
    shard = str(path / "hidden/c.0.0")
    (fd,) = (file.fd for file in psutil.Process().open_files() if file.path == shard)
    os.dup2(unreadable := os.open(shard, os.O_WRONLY), fd)
    os.close(unreadable)
    with pytest.raises(OSError, match=r"hidden/c\.0\.0.*Bad file descriptor"):
        hidden[300:]
    assert_same_bits(hidden[300:], _HIDDEN[300:])
