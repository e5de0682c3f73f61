"""`SpillWriter` keeps a numbered cache for each run of Lightning's validation and test stages."""

import copy
import os

import lightning.pytorch
import pytest
import pytorch_lightning
import torch
from torch.utils.data import DataLoader

import spillcache
from spillcache.integrations.lightning import SpillWriter
from tests.integrations.ranks import run_on_two_ranks
from tests.integrations.test_lightning import Stream, X
from tests.support import assert_same_bits

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*does not have many workers",
    "ignore:GPU available but not used",
    "ignore:.*LeafSpec.*is deprecated",
    "ignore:.*sampler has shuffling enabled",
    "ignore:.*use of fork",
    "ignore:.*Consider setting `persistent_workers",
    "ignore:Couldn't infer the batch indices",
)


def run(call, writers, loaders, pl=lightning.pytorch, step=None, **options):
    class Model(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.ones(1))

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=1)

        def training_step(self, batch, batch_idx):
            return -self.weight.sum()  # Each step adds one to the weight.

        def validation_step(self, batch, batch_idx, dataloader_idx=0):
            return step(batch) if step else {"y": batch * self.weight, "loss": batch.sum()}

        test_step = predict_step = validation_step

    quiet = ["logger", "enable_progress_bar", "enable_checkpointing", "enable_model_summary"]
    trainer = pl.Trainer(
        accelerator="cpu", callbacks=writers, max_epochs=2, **dict.fromkeys(quiet, False), **options
    )
    if call == "fit":
        trainer.fit(Model(), DataLoader(X[: 2 * trainer.num_devices]), loaders)
        assert type(trainer.train_dataloader.batch_sampler) is torch.utils.data.BatchSampler
    else:
        getattr(trainer, call)(
            Model(), loaders, **{"return_predictions" if call == "predict" else "verbose": False}
        )
    assert "process_dataloader" not in vars(trainer.strategy)


def assert_two_epochs(path):
    assert sorted(os.listdir(path / "validate")) == ["0", "1"]
    for epoch in range(2):
        view = spillcache.open(path / "validate" / str(epoch))
        assert view.attrs == {"epoch": epoch, "step": 2 * epoch + 2, "split": "dev"}
        assert_same_bits(view["y"], X * (2 * epoch + 3))


@pytest.mark.parametrize(
    ("pl", "workers"),
    [(pytorch_lightning, {}), (lightning.pytorch, {"num_workers": 1, "persistent_workers": True})],
)
def test_fit_writes_each_validation_in_order_but_not_the_sanity_check(path, pl, workers):
    loader = DataLoader(X, 2, shuffle=True, **workers)
    sampler = loader.batch_sampler
    run("fit", [SpillWriter(path, stages=["validate"], attrs={"split": "dev"})], loader, pl)
    assert_two_epochs(path)
    assert loader.batch_sampler is sampler


def test_each_stage_and_each_loader_has_its_caches(tmp_path):
    stages = ["validate", "test", "predict"]
    writers = [SpillWriter(tmp_path / name, stages=stages) for name in "ab"]
    loaders = [DataLoader(X, 4, shuffle=True), DataLoader(Stream(-X), 3)]
    for stage in *stages, "test":
        run(stage, writers, loaders)
    for root in tmp_path / "a", tmp_path / "b":
        for folder in "validate/0", "test/0", "test/1", "predict/0":
            assert_same_bits(spillcache.open(root / folder / "0")["y"], X)
            assert_same_bits(spillcache.open(root / folder / "1")["y"], -X)


def test_loaders_that_are_drawn_from_together_share_a_cache(path):
    loaders = lightning.pytorch.utilities.CombinedLoader([DataLoader(X, 4), DataLoader(-X, 4)], "min_size")
    run("test", [SpillWriter(path, stages="test")], loaders, step=lambda pair: pair[0] - pair[1])
    assert_same_bits(spillcache.open(path / "test" / "0")["output"], 2 * X)


def test_mode_is_about_an_earlier_programs_runs(path):
    def test(x, **options):
        run("test", [SpillWriter(path, stages=["test"], **options)], DataLoader(x, 4))

    test(X)
    with pytest.raises(spillcache.CacheExistsError, match="already holds run 0"):
        SpillWriter(path, stages=["test"])
    test(2 * X, mode="a")
    assert_same_bits(spillcache.open(path / "test" / "1")["y"], 2 * X)
    writer = SpillWriter(path, stages=["test"], mode="w")
    assert sorted(os.listdir(path / "test")) == ["0", "1"]  # until a new run starts
    for count in 1, 2, 3:  # A copy stands for a spawned process, which forgets the runs before it.
        run("test", [copy.deepcopy(writer)], DataLoader(3 * X, 4))
        assert len(os.listdir(path / "test")) == count
    assert_same_bits(spillcache.open(path / "test" / "0")["y"], 3 * X)


@pytest.mark.parametrize(
    ("call", "stages"),
    [("fit", None), ("validate", None), ("test", None), ("test", ["validate"]), ("predict", ["test"])],
)
def test_a_stage_that_was_not_asked_for_warns(path, call, stages):
    writer = SpillWriter(path, stages=stages) if stages else SpillWriter(path)
    with pytest.warns(UserWarning, match=f"writes nothing during {call}.*stages="):
        run(call, [writer], DataLoader(X, 4))
    assert not path.exists()


def test_a_loss_alone_is_kept_for_each_batch_and_nothing_at_all_warns(path):
    writer = SpillWriter(path, stages=["validate"])
    run("validate", [writer], DataLoader(X, 4), step=torch.sum)
    assert spillcache.open(path / "validate" / "0")["output"][:].tolist() == [x.sum() for x in X.split(4)]
    with pytest.warns(UserWarning, match="validation_step returned nothing"):
        run("validate", [writer], DataLoader(X, 4), step=lambda batch: None)


@pytest.mark.parametrize("stage", ["test", "predict"])
def test_a_shuffling_loader_that_gives_no_index_is_refused(path, stage):
    with pytest.raises(spillcache.SchemaError, match=r"(?s)it shuffles.*index=False"):
        run(stage, [SpillWriter(path, stages=[stage])], DataLoader(X[:, None], None, shuffle=True))


def test_a_failure_leaves_the_run_unfinished(path):
    with pytest.raises(ZeroDivisionError):
        run(
            "test",
            [SpillWriter(path, stages=["test"])],
            DataLoader(X, 4),
            step=lambda x: x * (1 / (len(x) - 3)),
        )
    view = spillcache.open(path / "test" / "0", partial=True)
    assert (view.complete, view.num_samples) == (False, 8)


@pytest.mark.parametrize("stages", [["fit"], "val", []])
def test_an_unknown_stage_is_refused(path, stages):
    with pytest.raises(ValueError, match=r"stages.*validate"):
        SpillWriter(path, stages=stages)


def test_two_processes(tmp_path):
    run_on_two_ranks(__name__, tmp_path)
    assert_two_epochs(tmp_path)


def on_each_rank(folder):
    """Eleven samples leave rank 1 with a repeat."""
    writer = SpillWriter(folder, stages=["validate", "test"], attrs={"split": "dev"})
    run("fit", [writer], DataLoader(X, 2), strategy="ddp", devices=2)
    assert_two_epochs(folder)
    run("test", [writer], DataLoader(X, 4, sampler=range(10, -1, -1)), strategy="ddp", devices=2)
    assert_same_bits(spillcache.open(folder / "test" / "0")["y"], X)
    losses, writer = torch.tensor([10.0, 1, 1, 1, 1]), SpillWriter(folder / "losses", stages=["test"])
    for size in 1, 3:  # The sampler pads rank 1 with the first sample.
        run("test", [writer], DataLoader(losses, size), step=torch.mean, strategy="ddp", devices=2)
    assert spillcache.open(folder / "losses/test/0").batch_mean("output") == pytest.approx(2.8)
    with pytest.raises(ValueError, match="padding"):
        spillcache.open(folder / "losses/test/1").batch_mean("output")
