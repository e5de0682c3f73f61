"""A Dask cluster of two processes on loopback, with a bucket or a folder."""

import os
import signal

import numpy as np
import pytest
import torch
from distributed import Client, LocalCluster
from torch.utils.data import DataLoader

import spillcache
from spillcache import IncompleteCacheError
from tests.store.ranks.samples import dense


@pytest.fixture(scope="module")
def client(server):
    """The environment leads here and on the workers to the server, as it would to a real bucket."""
    settings = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    settings["scheduler_kwargs"] = {"dashboard_address": "127.0.0.1:0"}  # or it takes port 8787 all the same
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_ENDPOINT_URL", server.direct)
        with LocalCluster(**settings, silence_logs=50) as cluster, Client(cluster) as client:
            yield client


class Mortal(torch.nn.Module):
    """Kills the first process that brings it sample 5, and leaves a note of that in `folder`."""

    def __init__(self, folder):
        super().__init__()
        self.folder, self.weight = folder, torch.nn.Parameter(torch.tensor([3.0, 4.0]))

    def forward(self, x):
        if 5 in x and not (self.folder / "killed").exists():
            (self.folder / "killed").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return x[:, None] * self.weight


def test_a_cache_is_made_grown_and_added_to_while_a_worker_is_killed(client, tmp_path):
    model, dask_client = Mortal(tmp_path), client
    for count in 12, 16:
        files = [f"cats/{number:03}.jpg" for number in range(count)]
        loader = DataLoader(torch.arange(float(count)), 4)

        emb = spillcache.predict(
            model, loader, "s3://lab/emb.zarr", index=files, mode="a", client=dask_client
        )
        one = emb.loc(["cats/001.jpg"])
        norms = np.sqrt((emb["output"] ** 2).lazy.sum(axis=1))
        spillcache.add_fields("s3://lab/emb.zarr", {"norm": norms}, resume=True)

        view = spillcache.open("s3://lab/emb.zarr")
        assert one["output"][:].tolist() == [[3, 4]]
        assert (view.index.tolist(), view["norm"][:].tolist()) == (files, list(range(0, 5 * count, 5)))
    assert (tmp_path / "killed").exists()
    assert spillcache.verify("s3://lab/emb.zarr") == []


def test_workers_get_the_secrets_add_fields_and_verify(s3, place, client):
    if place.remote:
        place.options = s3.options | {"client_options": {"default_headers": {"X-Pass": "secret"}}}
        s3.intercept = lambda request: 403 * (request.headers.get("X-Pass") != "secret")
    for numbers in [3, 1], [0, 2]:
        place.write(numbers, mode="a", rank="any", num_samples=4)
    view = place.add_fields({"total": place.open()["dense"].lazy.sum(axis=1)}, client=client, progress=False)
    assert view["total"][:].tolist() == dense(range(4)).sum(axis=1).tolist()
    assert client.submit(lambda view: view["total"][3], view).result() == 6
    assert place.verify(client=client) == []
    s3.intercept, options = lambda request: None, place.options
    place.options = options and s3.options
    place.delete(next(name for name in sorted(place.names()) if name.endswith("total/c.0")))
    (problem,) = place.verify(client=client)
    assert "field 'total'" in problem
    assert list(place.drop_fields("total")) == ["dense", "ragged", "text"]
    assert place.verify() == []
    place.remove()
    assert place.names() == set()


def test_adding_fields_raises_a_tasks_own_error_and_is_resumed(path, client, tmp_path):
    def double(x):
        if 3 in x and not (tmp_path / "mended").exists():
            raise ZeroDivisionError("mine")
        return 2 * x

    with spillcache.SpillCache(path) as cache:
        cache.append({"x": np.arange(6)})
    fields = {"double": cache.view()["x"].map(double)}
    with pytest.raises(ZeroDivisionError, match="mine"):
        spillcache.add_fields(path, fields, client=client)
    with pytest.raises(IncompleteCacheError, match="resume=True"):
        spillcache.open(path)["double"][:]
    (tmp_path / "mended").touch()
    view = spillcache.add_fields(path, fields, client=client, resume=True)
    assert view["double"][:].tolist() == [0, 2, 4, 6, 8, 10]


def test_a_field_that_workers_replace_stays_until_the_new_one_is_whole(path, client):
    def fail(x):
        if 4 in x:
            raise ZeroDivisionError("mine")
        return x

    with spillcache.SpillCache(path) as cache:
        cache.append({"x": np.arange(6)})
    view = spillcache.add_fields(path, {"y": 2 * np.arange(6)})
    with pytest.raises(ZeroDivisionError, match="mine"):
        spillcache.add_fields(path, {"y": view["x"].map(fail)}, client=client, overwrite=True)
    assert spillcache.open(path)["y"][:].tolist() == [0, 2, 4, 6, 8, 10]
    view = spillcache.add_fields(path, {"y": view["y"] + 1}, client=client, overwrite=True)
    assert view["y"][:].tolist() == [1, 3, 5, 7, 9, 11]
    assert spillcache.verify(path) == []
