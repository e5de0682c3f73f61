"""`predict(client=)` on a Dask cluster of two processes, on the loopback interface."""

import _thread
import functools
import os
import signal
import threading
import time
import uuid

import pytest
import torch
from distributed import Client, LocalCluster
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

import spillcache
from spillcache import CacheExistsError, IncompleteCacheError, SchemaError, StaleCacheError
from tests.fixtures import format_1_runs as runs
from tests.store.anywhere.s3 import Server
from tests.support import assert_same_bits

X = torch.arange(60.0)[:, None]


@pytest.fixture(scope="module")
def client():
    settings = {"n_workers": 2, "threads_per_worker": 2, "host": "127.0.0.1", "dashboard_address": None}
    settings["scheduler_kwargs"] = {"dashboard_address": "127.0.0.1:0"}  # or it takes a fixed port
    with LocalCluster(**settings, silence_logs=50) as cluster, Client(cluster) as client:
        yield client


class Noting(nn.Module):
    """Triples its input, and leaves a file in `folder` for each batch and for each copy that is loaded."""

    def __init__(self, folder):
        super().__init__()
        self.folder, self.weight, self.dropout = folder, nn.Parameter(torch.tensor(3.0)), nn.Dropout()
        folder.mkdir(exist_ok=True)

    def __setstate__(self, state):
        super().__setstate__(state)
        (self.folder / f"copy {os.getpid()} {uuid.uuid4()}").touch()

    def forward(self, x):
        (self.folder / f"batch {int(x[0])} {uuid.uuid4()}").touch()
        return self.dropout(x * self.weight)

    def notes(self, kind):
        files = list(self.folder.glob(f"{kind} *"))
        for file in files:
            file.unlink()
        return sorted(int(file.name.split()[1]) for file in files)


@pytest.fixture
def model(tmp_path):
    return Noting(tmp_path / "notes")


def predict(model, client, path, x=X, loading=None, **options):
    loader = DataLoader(x, 10, **loading or {})
    return spillcache.predict(model, loader, path, client=client, **{"progress": False, **options})


def test_each_batch_runs_once_and_the_model_reaches_each_worker_once(model, client, path, capsys):
    view = predict(model, client, path, loading={"num_workers": 1}, progress=True)
    assert view.complete
    assert_same_bits(view["output"], 3 * X)
    assert model.notes("batch") == list(range(0, 60, 10))
    copies = model.notes("copy")
    assert len(copies) == len(set(copies)) > 0
    assert "60/60" in capsys.readouterr().err
    with pytest.raises(CacheExistsError):
        predict(model, client, path)
    assert_same_bits(predict(model, client, path, -X[:20], mode="w")["output"], -3 * X[:20])


def test_calling_again_checks_resumes_and_grows(model, client, path):
    names = [f"{number}.jpg" for number in range(60)]
    assert not predict(model, client, path, X[:40], index=names[:40], mode="a", max_batches=3).complete
    model.notes("batch")
    view = predict(model, client, path, X.flip(0), index=names[::-1], mode="a")
    assert view.index.tolist() == names[::-1]
    assert_same_bits(view["output"], 3 * X.flip(0))
    assert len(model.notes("batch")) == 3 + 3
    assert_same_bits(spillcache.open(path).loc(names)["output"], 3 * X)
    with pytest.raises(StaleCacheError, match="field 'output'"):
        predict(model, client, path, -X, index=names, mode="a")


def test_a_cache_grows_by_position_here_or_on_the_cluster(model, client, path):
    for count, where in (15, None), (30, client), (45, None), (60, client):
        assert not predict(model, where, path, X[:count], mode="a", max_batches=1).complete
        assert_same_bits(predict(model, where, path, X[:count], mode="a")["output"], 3 * X[:count])
        assert spillcache.open(path).num_samples == count


def test_going_back_to_an_earlier_list_finishes_the_cache(model, client, path):
    names = list(map(str, range(30)))
    predict(model, client, path, X[:10], index=names[:10], mode="a")
    assert not predict(model, client, path, X[:30], index=names, mode="a", max_batches=0).complete
    assert predict(model, client, path, X[:10], index=names[:10], mode="a").complete


def test_some_of_the_samples_do_not_finish_a_cache_that_expects_more(model, client, path):
    predict(model, client, path, mode="a", max_batches=1)
    assert not predict(model, client, path, loading={"sampler": range(30)}, mode="a").complete


@pytest.mark.parametrize("clustered", [False, True])
@pytest.mark.parametrize("index", ["auto", list(map(str, range(60)))], ids=["positions", "names"])
def test_an_old_cache_stays_until_the_first_batch_has_worked(model, client, path, clustered, index):
    run = functools.partial(predict, model, client if clustered else None, path, index=index, mode="w")
    predict(model, None, path, -X[:20])
    for mistake in {"step": lambda *_: {}["missing"]}, {"compression": "zip"}, {"exclude": ["emial"]}:
        with pytest.raises((KeyError, ValueError), match=r"missing|zip|emial"):
            run(**mistake)
        assert_same_bits(spillcache.open(path)["output"], -3 * X[:20])
    assert_same_bits(run()["output"], 3 * X)


def test_a_run_that_fails_in_its_first_batch_can_simply_be_run_again(model, client, path):
    with pytest.raises(KeyError):
        predict(model, client, path, X[:10], step=lambda *_: {}["missing"])
    assert_same_bits(predict(model, client, path, X[:10])["output"], 3 * X[:10])


def test_a_loader_that_drops_samples_finishes(model, client, path):
    predict(model, client, path, X[:25], {"drop_last": True})
    assert_same_bits(spillcache.open(path)["output"], 3 * X[:20])


def test_an_empty_data_set_and_a_damaged_cache_are_no_obstacle(model, client, path):
    assert predict(model, client, path, X[:0]).complete
    predict(model, client, path, X[:10], mode="w")
    for record in path.rglob("*.json"):
        record.write_text("{")
    assert_same_bits(predict(model, client, path, X[:20], mode="w")["output"], 3 * X[:20])


def test_what_repair_forgets_is_computed_again(model, client, path):
    predict(model, client, path, X[:30])
    max(file for file in path.rglob("output/*") if file.name != "zarr.json").unlink()
    spillcache.repair(path)
    model.notes("batch")
    assert_same_bits(predict(model, client, path, X[:30], mode="a")["output"], 3 * X[:30])
    assert len(model.notes("batch")) == 2 + 1


def test_an_unfinished_format_1_cache_resumes(client, tmp_path):
    for name in "one_rank", "two_ranks":
        path = runs.unpack(tmp_path / name) / f"{name}.zarr"
        assert_same_bits(runs.predict(path, runs.loader(), client=client)["output"], runs.outputs())


def test_a_tasks_own_error_is_raised_and_the_run_resumes(model, client, path):
    def step(model, x):
        return model(x) if x[0] != 30 else {}["missing"]

    with pytest.raises(KeyError, match="missing"):
        predict(model, client, path, step=step, mode="a")
    with pytest.raises(IncompleteCacheError):
        spillcache.open(path)
    assert_same_bits(predict(model, client, path, mode="a")["output"], 3 * X)


def test_the_device_is_resolved_on_the_workers(model, client, path):
    view = predict(
        model, client, path, device="meta", step=lambda m, x: [f"{m.weight.device} {x.device}"] * 10
    )
    assert set(view["output"]) == {"meta meta"}
    assert model.weight.is_cpu


def test_a_task_with_other_fields_or_another_model_is_refused(client, tmp_path):
    def changing(x):
        return {"a": x} if x[0] < 30 else {"b": x}

    with pytest.raises((SchemaError, StaleCacheError)):
        predict(changing, client, tmp_path / "fields")
    assert len(spillcache.open(tmp_path / "fields", partial=True)) == 1

    def own_weights(x):
        layer = nn.Linear(1, 1)
        nn.init.constant_(layer.weight, os.getpid())
        (tmp_path / f"worker {os.getpid()}").touch()
        while len(list(tmp_path.glob("worker *"))) < 2:
            time.sleep(0.01)
        return layer(x)

    with pytest.raises(StaleCacheError, match="other weights"):
        predict(own_weights, client, tmp_path / "weights")


def test_ctrl_c_cancels_the_tasks(model, client, path, tmp_path, request):
    # A shell's background job ignores the signal. If this fails, no task may be left to block a worker.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    request.addfinalizer((tmp_path / "go on").touch)

    def step(model, x):
        outputs = model(x)
        while not (tmp_path / "go on").exists():
            time.sleep(0.01)
        return outputs

    def interrupt():
        while not any(model.folder.glob("batch *")):
            time.sleep(0.01)
        _thread.interrupt_main()

    threading.Thread(target=interrupt).start()
    with pytest.raises(KeyboardInterrupt):
        predict(model, client, path, X.repeat(10, 1), step=step)

    def states():
        found = client.run(lambda dask_worker: [task.state for task in dask_worker.state.tasks.values()])
        return set().union(*found.values())

    while states() - {"cancelled"}:
        time.sleep(0.01)
    (tmp_path / "go on").touch()
    while states():
        time.sleep(0.01)
    assert len(model.notes("batch")) <= 2


@pytest.mark.parametrize(
    ("change", "match"),
    [
        ({"path": None}, "needs a path"),
        ({"index": None}, "index='auto'"),
        ({"rank": 0}, "deals the samples itself"),
        ({"loading": {"sampler": DistributedSampler(X, 2, 0)}}, "deals the samples itself"),
        ({"loading": {"sampler": [0, 1, 1]}}, "each sample once, got sample 1 again"),
        ({"client": "tcp://127.0.0.1:1"}, "must be a dask.distributed.Client"),
    ],
)
def test_what_a_cluster_cannot_do_is_refused(model, client, path, change, match):
    with pytest.raises((ValueError, TypeError), match=match):
        predict(model, **{"client": client, "path": path} | change)
    assert not path.exists()


def test_a_killed_worker_loses_nothing_on_s3(model, client, tmp_path):
    def step(model, x):
        if x[0] == 30 and not (tmp_path / "killed").exists():
            (tmp_path / "killed").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return model(x)

    with Server().running() as server:
        remote = {"path": "s3://lab/preds.zarr", "storage_options": server.options}
        view = predict(model, client, step=step, index=list(map(str, range(60))), mode="a", **remote)
        assert (tmp_path / "killed").exists()
        assert_same_bits(view["output"], 3 * X)
        assert spillcache.verify(**remote) == []
