"""`predict` resumes at a URL, where a rank has a part for each run, and after `repair`."""

import pytest
import torch
from torch.utils.data import DataLoader

import spillcache
from spillcache import StaleCacheError
from tests.store.anywhere.s3 import Server
from tests.support import assert_same_bits

X = torch.arange(40.0)[:, None].repeat(1, 3)
INDICES = ["auto", 1, None, [f"{number}.txt" for number in range(40)]]
each_index = pytest.mark.parametrize("index", INDICES, ids=["sampler", "key", "none", "names"])


def predict(path, index, sign=1, sampler=None, **options):
    def model(x):
        return {"y": sign * x, "loss": x.mean()}

    loader = DataLoader(list(zip(X, range(40), strict=True)), 6, sampler=sampler)
    return spillcache.predict(model, loader, path, index=index, mode="a", progress=False, **options)


@pytest.fixture(scope="module")
def server():
    with Server().running() as server:
        yield server


@each_index
def test_a_run_at_a_url_is_checked_and_resumed(server, tmp_path, index):
    url, remote = f"s3://lab/{tmp_path.name}", {"storage_options": server.options}
    for max_batches in 2, 2, None, None:
        view = predict(url, index, max_batches=max_batches, **remote)
    with pytest.raises(StaleCacheError, match="field 'y'"):
        predict(url, index, sign=-1, **remote)
    for found in view, spillcache.open(url, **remote):
        assert_same_bits(found["y"], X)
        assert found.batch_mean("loss") == pytest.approx(19.5)


@each_index
def test_ranks_resume_at_a_url(server, tmp_path, index):
    url, remote = f"s3://lab/{tmp_path.name}", {"storage_options": server.options}
    for max_batches in 2, None:
        for rank in range(2):
            share = {"sampler": range(20 * rank, 20 * rank + 20), "rank": rank, "world_size": 2}
            predict(url, index, max_batches=max_batches, **share, **remote)
    assert_same_bits(spillcache.open(url, **remote)["y"], X)


@each_index
def test_what_repair_forgets_is_computed_again(path, index):
    for max_batches in 3, None:  # each run leaves shards of its own
        predict(path, index, max_batches=max_batches)
    max(file for file in (path / "y").iterdir() if file.name != "zarr.json").unlink()
    spillcache.repair(path)
    assert not spillcache.open(path, partial=True).complete
    assert_same_bits(predict(path, index)["y"], X)
    assert_same_bits(predict(path, index)["y"], X)
    assert spillcache.verify(path) == []
