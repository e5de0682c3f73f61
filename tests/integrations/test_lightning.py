"""`SpillWriter` stores what Lightning's `predict` returns, under both of Lightning's names."""

import os
import warnings

import lightning.pytorch
import pytest
import pytorch_lightning
import torch
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

import spillcache
from spillcache.integrations.lightning import SpillWriter
from tests.integrations.ranks import run_on_two_ranks
from tests.support import assert_same_bits, files_in

pytestmark = [
    pytest.mark.filterwarnings("ignore:.*does not have many workers"),
    pytest.mark.filterwarnings("ignore:GPU available but not used"),
    pytest.mark.filterwarnings("ignore:.*LeafSpec.*is deprecated"),
    pytest.mark.filterwarnings("ignore:Couldn't infer the batch indices"),
]

PACKAGES = [lightning.pytorch, pytorch_lightning]
X = torch.arange(33.0).reshape(11, 3)


class Stream(IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


@pytest.fixture(params=PACKAGES, ids=lambda package: package.__name__)
def pl(request):
    return request.param


def outputs(x):
    return {"y": x * 2, "top": x.argmax(dim=1) + x[:, 0].long()}


def predict(pl, callbacks, loaders, step=outputs, returns=False, **options):
    class Model(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.ones(1))

        def predict_step(self, batch, batch_idx, dataloader_idx=0):
            return step(batch)

    quiet = dict.fromkeys(["logger", "enable_progress_bar", "enable_checkpointing"], False)
    trainer = pl.Trainer(accelerator="cpu", callbacks=callbacks, **quiet, **options)
    return trainer.predict(Model(), loaders, return_predictions=returns)


def assert_holds(path, batches):
    view = spillcache.open(path)
    assert list(view) == list(batches[0])
    for key in view:
        assert_same_bits(view[key], torch.cat([batch[key] for batch in batches]))


def test_matches_lightnings_own_result(pl, path):
    loader = DataLoader(X, batch_size=4)
    assert predict(pl, [SpillWriter(path, attrs={"split": "test"})], loader) is None
    assert_holds(path, predict(pl, [], loader, returns=True))
    assert spillcache.open(path).attrs == {"split": "test"}


@pytest.mark.filterwarnings("ignore:.*sampler has shuffling enabled")
def test_shuffled_batches_read_in_data_set_order(pl, path):
    predict(pl, [SpillWriter(path)], DataLoader(X, batch_size=4, shuffle=True))
    assert_holds(path, [outputs(X)])


def test_several_loaders_and_no_stale_indices_for_an_iterable_one(pl, path):
    # The first loader ends on the indices [3, 2, 1, 0], which would fit the others' batches.
    loaders = [
        DataLoader(X, batch_size=4, sampler=range(7, -1, -1)),
        DataLoader(Stream(X + 100), batch_size=4),
        DataLoader(list((X + 200).split(4)), batch_size=None),
        DataLoader(X + 300, batch_size=5),
        DataLoader(X, batch_size=4, sampler=range(10, -1, -1)),
    ]
    predict(pl, [SpillWriter(path)], loaders)
    assert_holds(path / "0", [outputs(X[:8])])
    for number, batches in list(enumerate(predict(pl, [], loaders, returns=True)))[1:4]:
        assert_holds(path / str(number), batches)
    assert_holds(path / "4", [outputs(X)])


def test_named_loaders_are_numbered_and_two_writers_coexist(pl, tmp_path):
    loaders = {"b": DataLoader(X, batch_size=4), "a": DataLoader(-X, batch_size=4)}
    predict(pl, [SpillWriter(tmp_path / "all"), SpillWriter(tmp_path / "y", keys=["y"])], loaders)
    assert_holds(tmp_path / "all" / "0", [outputs(X)])
    assert_holds(tmp_path / "y" / "1", [{"y": -X * 2}])


@pytest.mark.filterwarnings("ignore:predict returned None")
def test_none_is_left_out(pl, path):
    predict(pl, [SpillWriter(path)], DataLoader(X, batch_size=4), lambda x: None if x[0, 0] == 12 else x)
    view = spillcache.open(path)
    assert list(view.index) == [0, 1, 2, 3, 8, 9, 10]
    assert_same_bits(view["output"], torch.cat([X[:4], X[8:]]))


def test_a_limited_run_is_finished(pl, path):
    predict(pl, [SpillWriter(path)], DataLoader(X, batch_size=4), limit_predict_batches=2)
    assert_holds(path, [outputs(X[:8])])


def test_a_failure_leaves_an_unfinished_cache_that_mode_w_replaces(pl, path):
    def fail_on_the_last(x):
        return outputs(x) if len(x) == 4 else 1 / 0

    writer, loader = SpillWriter(path, mode="w"), DataLoader(X, batch_size=4)
    with pytest.raises(ZeroDivisionError):
        predict(pl, [writer], loader, fail_on_the_last)
    with pytest.raises(spillcache.IncompleteCacheError):
        spillcache.open(path)
    assert_same_bits(spillcache.open(path, partial=True)["y"], X[:8] * 2)

    predict(pl, [writer], loader)
    assert_holds(path, [outputs(X)])
    with pytest.raises(spillcache.CacheExistsError):
        predict(pl, [SpillWriter(path)], loader, lambda x: pytest.fail("the model ran"))


@pytest.mark.parametrize("count", [1, 2])
def test_mode_w_keeps_the_old_caches_until_a_step_has_worked(path, count):
    loaders = [DataLoader(X, batch_size=4)] * count
    predict(PACKAGES[0], [SpillWriter(path)], loaders)
    files = files_in(path)
    with pytest.raises(ZeroDivisionError):
        predict(PACKAGES[0], [SpillWriter(path, mode="w")], loaders, lambda x: 1 / 0)
    assert files_in(path) == files


@pytest.mark.parametrize("returns", [None, True])
def test_return_predictions_left_on_warns(pl, path, returns):
    with pytest.warns(UserWarning, match="return_predictions=False"):
        kept = predict(pl, [SpillWriter(path)], DataLoader(X, batch_size=4), returns=returns)
    assert_holds(path, kept)


def test_another_writer_that_keeps_the_epoch_warns(pl, path):
    class Hoarder(pl.callbacks.BasePredictionWriter):
        def write_on_epoch_end(self, *_):
            pass

    with pytest.warns(UserWarning, match="Hoarder has write_interval='epoch'"):
        predict(pl, [SpillWriter(path), Hoarder("epoch")], DataLoader(X, batch_size=4))


@pytest.mark.filterwarnings("ignore:.*use of fork")
def test_workers_that_may_deliver_out_of_order_give_data_set_order(path):
    loader = DataLoader(X, batch_size=4, sampler=range(10, -1, -1), num_workers=1, in_order=False)
    predict(lightning.pytorch, [SpillWriter(path)], loader)
    assert_holds(path, [outputs(X)])


def test_bad_options_fail_in_the_constructor(path):
    with pytest.raises(ValueError, match="cannot take mode='a'"):
        SpillWriter(path, mode="a")
    with pytest.raises(TypeError, match="index must be True or False, got 'id'"):
        SpillWriter(path, index="id")


@pytest.mark.parametrize(("before", "after"), [(1, 2), (2, 1), (3, 2)])
def test_another_number_of_loaders_is_refused_or_replaces_everything(path, before, after):
    def run(x, count, **options):  # A tuple's fields are named "0" and "1", like the caches of two loaders.
        loaders = [DataLoader(x, batch_size=4)] * count
        predict(lightning.pytorch, [SpillWriter(path, **options)], loaders, lambda x: (x, x + 1))

    run(-X, before)
    files = files_in(path)
    with pytest.raises(spillcache.CacheExistsError, match="mode='w'"):
        run(X, after)
    assert files_in(path) == files

    run(X, after, mode="w")
    if after == 1:
        assert_same_bits(spillcache.open(path)["0"], X)
    else:
        assert sorted(os.listdir(path)) == ["0", "1"]
        assert_same_bits(spillcache.open(path / "1")["0"], X)


@pytest.mark.parametrize("name", ["notes.txt", "0/notes.txt"])
def test_mode_w_leaves_other_files_alone(path, name):
    (path / name).parent.mkdir(parents=True)
    (path / name).write_text("mine")
    with pytest.raises(spillcache.CacheExistsError, match="not a cache"):
        predict(lightning.pytorch, [SpillWriter(path, mode="w")], DataLoader(X, batch_size=4))
    assert files_in(path) == {path / name: 4}


@pytest.mark.parametrize(
    "loader",
    [
        pytest.param(DataLoader(X, 4, collate_fn=lambda rows: torch.stack(rows[1:])), id="collate drops"),
        pytest.param(DataLoader({"a": X[0], "b": X[1]}, 2, sampler=["b", "a"]), id="string keys"),
        pytest.param(DataLoader(X, 2, sampler=[(0, slice(2)), (1, slice(2))]), id="tuple keys"),
    ],
)
def test_a_loader_whose_keys_are_no_index_needs_index_false(path, loader):
    pl = lightning.pytorch
    with pytest.raises(spillcache.SchemaError, match=r"SpillWriter\(path, index=False\)"):
        predict(pl, [SpillWriter(path)], loader)
    predict(pl, [SpillWriter(path, index=False, mode="w")], loader)
    assert_holds(path, predict(pl, [], loader, returns=True))


def test_repeated_samples_read_once_and_index_false_keeps_them(path):
    loader = DataLoader(X, batch_size=4, sampler=[2, 2, 0, 0, 1, 1])
    predict(lightning.pytorch, [SpillWriter(path)], loader)
    assert_holds(path, [outputs(X[:3])])
    with pytest.raises(spillcache.SchemaError, match="index=False"):
        predict(lightning.pytorch, [SpillWriter(path, mode="w")], loader, torch.rand_like)
    predict(lightning.pytorch, [SpillWriter(path, index=False, mode="w")], loader)
    assert_holds(path, [outputs(X[loader.sampler])])


def test_a_loader_that_reorders_its_batches_gives_data_set_order(path):
    class Backwards(DataLoader):
        def __iter__(self):
            return reversed(list(super().__iter__()))

    predict(PACKAGES[0], [SpillWriter(path)], Backwards(X, batch_size=1))
    assert_holds(path, [outputs(X)])


def test_a_loader_that_makes_other_batches_is_stored_only_if_its_samples_are_in_order(path):
    class Negating(DataLoader):
        def __iter__(self):
            return (-batch for batch in super().__iter__())

    predict(PACKAGES[0], [SpillWriter(path)], Negating(X, batch_size=4))
    assert_holds(path, [outputs(-X)])
    with pytest.raises(spillcache.SchemaError, match=r"(?s)__iter__ of Negating.*index=False"):
        predict(PACKAGES[0], [SpillWriter(path, mode="w")], Negating(X, 4, sampler=range(10, -1, -1)))


def test_a_collate_that_sorts_is_undone_and_one_that_refills_is_refused(path):
    def sort(rows):
        return torch.stack(sorted(rows, key=lambda row: -row[0]))

    def refill(rows):
        kept = [row for row in rows if row[0] != 15]
        return torch.stack(kept + kept[: len(rows) - len(kept)])

    predict(PACKAGES[0], [SpillWriter(path)], DataLoader(X, 4, collate_fn=sort))
    assert_holds(path, [outputs(X)])
    with pytest.raises(spillcache.SchemaError, match=r"(?s)drops a sample.*index=False"):
        predict(PACKAGES[0], [SpillWriter(path, mode="w")], DataLoader(X, 4, collate_fn=refill))


def test_two_processes(tmp_path):
    run_on_two_ranks(__name__, tmp_path)
    for pl in PACKAGES:
        in_ram = predict(pl, [], DataLoader(X, batch_size=4), returns=True)
        for number in "012":
            assert_holds(tmp_path / pl.__name__ / number, in_ram)


def on_each_rank(folder):
    rank = int(os.environ["RANK"])
    for pl in PACKAGES:
        path = folder / pl.__name__
        with warnings.catch_warnings():
            warnings.filterwarnings("error", module="spillcache")
            predict(pl, [SpillWriter(path)], DataLoader(X, batch_size=2), strategy="ddp", devices=2)
        assert_holds(path, [outputs(X)])
        ddp, writer = {"strategy": "ddp", "devices": 2}, SpillWriter(path, mode="w")
        predict(pl, [writer], DataLoader(X.split(6)[rank], 2), use_distributed_sampler=False, **ddp)
        assert_holds(path, [outputs(X)])
        with pytest.raises(
            (ValueError, spillcache.StaleCacheError), match=r"same whole data set|Another rank"
        ):
            predict(pl, [writer], DataLoader(X, 2), use_distributed_sampler=False, **ddp)
        with pytest.raises(spillcache.StaleCacheError, match=r"other data|Another rank"):
            predict(pl, [writer], DataLoader(X.flip(0) if rank else X, 2), **ddp)
        for x in -X, X:  # Each run replaces the one before.
            loaders = [
                DataLoader(x, batch_size=2),
                DataLoader(x, batch_size=2, sampler=DistributedSampler(x, 2, rank)),  # Shuffles and pads.
                DataLoader(Stream(x.split(6)[rank]), batch_size=2),
            ]
            predict(pl, [SpillWriter(path, mode="w")], loaders, strategy="ddp", devices=2)
            for number in "012":
                assert_holds(path / number, [outputs(x)])
            assert sorted(os.listdir(path)) == ["0", "1", "2"]
        with pytest.raises(spillcache.CacheExistsError):  # On both ranks, so that neither is left waiting.
            predict(pl, [SpillWriter(path)], loaders[0], strategy="ddp", devices=2)
