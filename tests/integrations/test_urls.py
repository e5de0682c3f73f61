"""Every adapter writes to a URL, and no file that a framework saves has its secret."""

import pickle

import lightning.pytorch as pl
import pytest
import torch
from torch.utils.data import DataLoader

import spillcache
from spillcache.compat import Meter, cache_preds
from spillcache.integrations.catalyst import AccumulativeMetric
from spillcache.integrations.lightning import SpillWriter
from tests.integrations import test_lightning, test_transformers
from tests.store.anywhere.s3 import Server
from tests.support import assert_same_bits

pytestmark = test_lightning.pytestmark

SECRET = "a-made-up-secret"
X = test_lightning.X


@pytest.fixture(scope="module")
def remote():
    with Server().running() as server:
        yield {"storage_options": server.options | {"secret_access_key": SECRET}}


@pytest.fixture
def url(tmp_path):
    return f"s3://lab/{tmp_path.name}"


def test_lightning_writes_refuses_and_replaces(url, remote):
    def run(loaders, **options):
        test_lightning.predict(pl, [SpillWriter(url, **options, **remote)], loaders)

    run([DataLoader(X, 4), DataLoader(-X, 4)])
    assert_same_bits(spillcache.open(f"{url}/1", **remote)["y"], -2 * X)
    with pytest.raises(spillcache.CacheExistsError):
        run(DataLoader(X, 4))
    run(DataLoader(X, 4), mode="w")
    assert_same_bits(spillcache.open(url, **remote)["y"], 2 * X)


class Keeping(pl.LightningModule):
    """Its writer is a hyperparameter."""

    def __init__(self, writer):
        super().__init__()
        self.save_hyperparameters()
        self.weight = torch.nn.Parameter(torch.ones(1))

    def configure_callbacks(self):
        return self.hparams.writer

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1)

    def training_step(self, batch):
        return -self.weight.sum()

    def validation_step(self, batch):
        return batch * self.weight


@pytest.mark.filterwarnings("ignore:The number of training batches")
def test_lightnings_checkpoints_and_hyperparameters_have_no_secret(url, remote, tmp_path):
    logger, quiet = (
        pl.loggers.CSVLogger(tmp_path),
        {"enable_progress_bar": False, "enable_model_summary": False},
    )
    trainer = pl.Trainer(accelerator="cpu", logger=logger, max_epochs=2, **quiet)
    trainer.fit(Keeping(SpillWriter(url, stages=["validate"], **remote)), DataLoader(X[:1]), DataLoader(X, 4))
    assert_same_bits(spillcache.open(f"{url}/validate/1", **remote)["output"], 3 * X)
    saved = {file.suffix: file.read_bytes() for file in tmp_path.rglob("*") if file.is_file()}
    for content in saved[".yaml"], saved[".ckpt"]:
        assert url.encode() in content
        assert SECRET.encode() not in content


def test_the_trainer_numbers_its_runs(url, remote, tmp_path):
    data = test_transformers.make_data()
    expected = test_transformers.build(test_transformers.Trainer, tmp_path).predict(data)
    for mode, number in ("x", 0), ("a", 1), ("w", 0):
        options = {"spill_path": url, "spill_options": {"mode": mode, **remote}}
        trainer = test_transformers.build(test_transformers.SpillTrainer, tmp_path, **options)
        test_transformers.assert_same_output(trainer.predict(data), expected)
        assert_same_bits(spillcache.open(f"{url}/{number}", **remote)["label_ids"].padded(-100), expected[1])
    with pytest.raises(spillcache.CacheNotFoundError):
        spillcache.open(f"{url}/1", **remote)


def test_catalyst_goes_on_after_the_announced_batches(url, remote):
    metric = AccumulativeMetric(["x"], path=url, **remote)
    assert SECRET.encode() not in pickle.dumps(metric)
    metric.reset(num_batches=2, num_samples=len(X))
    for x in X.split(4):
        metric.update(x=x)
    assert_same_bits(metric.compute()["x"][:], X)
    assert_same_bits(spillcache.open(f"{url}/0", **remote)["x"], X)


def test_cache_preds(url, remote):
    class Doubling(torch.nn.Module):
        def forward(self, x):
            return {"y": 2 * x}

    assert_same_bits(
        cache_preds(Doubling(), [{"x": x} for x in X.split(4)], path=url, **remote)["y"][:], 2 * X
    )
    assert_same_bits(spillcache.open(url, **remote)["x"], X)


@pytest.mark.parametrize("local", [False, True])
def test_a_meter_goes_on_from_its_history_or_replaces_it(url, remote, path, local):
    place = {"path": path} if local else {"path": url, **remote}
    for mode, loss, history in ("x", 1, [1]), ("a", 2, [1, 2]), ("w", 3, [3]):
        meter = Meter(silent=True, mode=mode, **place)
        meter.update({"loss": loss})
        meter.step()
        meter.close()
        assert (meter.epoch_id, meter.records["loss"][:].tolist()) == (len(history), history)
        assert spillcache.open(**place)["loss"][:].tolist() == history
