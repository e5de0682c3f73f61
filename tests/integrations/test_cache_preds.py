"""`cache_preds` behaves as c3dm's does."""

import errno
import re
import time

import pytest
import torch
from torch import nn

import spillcache
from spillcache.compat import cache_preds
from tests.integrations.full_disk import files_limited_to
from tests.support import SLACK_GB, assert_same_bits, assert_same_rows, peak_growth_gb


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.tensor(2.0))
        self.calls = []

    def forward(self, image, **_):
        self.calls.append((self.training, torch.is_grad_enabled()))
        return {
            "shape": image * self.scale,
            "camera": {"R": image[:, :2] + 1, "focal": float(image.sum())},
            "points": image.flatten(),  # Three rows for each sample.
            "count": len(image),
            "loss": image.mean(),
            "frame": -image[:, 0],  # Also the name of an input.
        }


class Stats:
    def __init__(self, last=-1):
        self.it, self.calls = {"test": last}, []

    def update(self, preds, time_start, stat_set):
        self.it[stat_set] += 1
        self.calls.append((set(preds), time_start, stat_set))


@pytest.fixture
def loader():
    images = torch.randn(10, 3, generator=torch.Generator().manual_seed(0))
    samples = [{"image": image, "frame": i, "file": f"{i}.png"} for i, image in enumerate(images)]
    return torch.utils.data.DataLoader(samples, batch_size=4)


def in_ram(loader):
    return [{**Model()(**batch), **batch} for batch in loader]


def test_fields_are_joined_and_index_to_tensors(loader):
    preds, batches = cache_preds(Model(), loader), in_ram(loader)

    assert type(preds) is type(preds["camera"]) is dict
    assert list(preds) == list(batches[0])
    for key in "shape", "points", "image", "frame":
        assert isinstance(preds[key][1:3], torch.Tensor)
        assert_same_bits(preds[key][:], torch.cat([batch[key] for batch in batches]))
    assert_same_bits(preds["camera"]["R"][:], torch.cat([batch["camera"]["R"] for batch in batches]))
    assert list(preds["file"]) == [f"{i}.png" for i in range(10)]
    assert preds["frame"][:].tolist() == list(range(10))


def test_numbers_have_one_entry_for_each_batch(loader):
    preds, batches = cache_preds(Model(), loader), in_ram(loader)
    focal = torch.tensor([batch["camera"]["focal"] for batch in batches], dtype=torch.float64)
    assert_same_bits(preds["camera"]["focal"][:], focal)
    assert_same_bits(preds["count"][:], torch.tensor([4, 4, 2]))
    assert_same_bits(preds["loss"][:], torch.stack([batch["loss"] for batch in batches]))


def test_lists_of_tensors_are_joined_end_to_end():
    meshes = [[torch.rand(2, 3), torch.rand(2, 3)], [torch.rand(5, 3)]]
    batches = [{"image": torch.ones(2, 3), "mesh": mesh} for mesh in meshes]
    assert_same_rows(cache_preds(Model(), batches)["mesh"], meshes[0] + meshes[1])


def test_a_list_of_strings_in_each_sample_is_joined_by_position():
    samples = [{"image": torch.ones(3), "names": [f"a{i}", f"b{i}"]} for i in range(3)]
    loader = torch.utils.data.DataLoader(samples, batch_size=2)
    first, second = cache_preds(Model(), loader)["names"]
    assert (list(first), list(second)) == (["a0", "a1", "a2"], ["b0", "b1", "b2"])
    assert (
        list(map(tuple, cache_preds(Model(), loader, cat=False)[0]["names"])) == next(iter(loader))["names"]
    )


def test_without_cat_there_is_a_dict_for_each_batch(loader):
    preds, batches = cache_preds(Model(), loader, cat=False), in_ram(loader)
    assert len(preds) == 3
    for got, batch in zip(preds, batches, strict=True):
        assert isinstance(got, dict)
        assert isinstance(got["shape"], torch.Tensor)
        assert_same_bits(got["points"], batch["points"])
        assert_same_bits(got["camera"]["R"], batch["camera"]["R"])
        assert list(got["file"]) == batch["file"]
        assert got["count"] == batch["count"]


@pytest.mark.parametrize("eval_mode", [True, False])
def test_the_mode_is_set_and_left_and_gradients_are_off(loader, eval_mode):
    model = Model().train(eval_mode)
    cache_preds(model, loader, eval_mode=eval_mode)
    assert model.calls == [(not eval_mode, False)] * 3
    assert model.training is not eval_mode


def test_strict_mode_refuses_a_clash(loader):
    with pytest.raises(AssertionError, match="frame"):
        cache_preds(Model(), loader, strict_mode=True)
    assert len(cache_preds(Model(), [{"image": torch.ones(2, 3)}], strict_mode=True)["shape"]) == 2


def test_stats_see_each_whole_batch_before_filtering(loader):
    stats, before = Stats(), time.time()
    preds = cache_preds(Model(), loader, ["camera", "unknown", "R", "sh*", "file"], stats)
    assert list(preds) == ["camera", "file"]
    started = stats.calls[0][1]
    assert before <= started <= time.time()
    assert stats.calls == [(set(in_ram(loader)[0]), started, "test")] * 3


def test_stats_that_are_out_of_step_are_refused(loader):
    with pytest.raises(AssertionError, match="is 5 at batch 0"):
        cache_preds(Model(), loader, stats=Stats(last=4))


@pytest.mark.parametrize(("n_extract", "size"), [(1, 4), (2, 8), (9, 10)])
def test_n_extract_counts_batches_and_loads_no_more(loader, n_extract, size):
    batches = (batch for batch in loader)
    assert len(cache_preds(Model(), batches, n_extract=n_extract)["shape"]) == size
    assert len(list(batches)) == max(3 - n_extract, 0)


def test_nothing_to_keep_gives_an_empty_dict(loader):
    assert cache_preds(Model(), loader, cache_vars=["unknown"]) == {}
    assert cache_preds(Model(), loader, n_extract=0) == {}


def test_path_and_options_reach_the_cache(loader, path):
    fields = {"shape": spillcache.Field(dtype="float16")}
    cache_preds(Model(), loader, path=path, fields=fields, attrs={"epoch": 3})
    stored = spillcache.open(path)
    assert stored.attrs == {"epoch": 3}
    assert_same_bits(stored["shape"], torch.cat([batch["shape"] for batch in in_ram(loader)]).half())
    assert len(stored["points"]) == 30


def test_fields_with_options_need_not_agree_on_rows_and_parents_pass_them_on(loader):
    fields = dict.fromkeys(["shape", "points", "camera"], spillcache.Field(dtype="float16"))
    preds, batches = cache_preds(Model(), loader, fields=fields), in_ram(loader)
    assert_same_bits(preds["points"][:], torch.cat([batch["points"] for batch in batches]).half())
    assert_same_bits(preds["camera"]["R"][:], torch.cat([batch["camera"]["R"] for batch in batches]).half())
    assert preds["image"][:].dtype == torch.float32


def test_a_failed_last_commit_releases_the_path(path):
    batches = [{"image": torch.rand(10_000, 3)}]
    with pytest.raises(spillcache.WriteError) as kept, files_limited_to(20_000):
        cache_preds(Model(), batches, path=path)
    assert_same_bits(cache_preds(Model(), batches, path=path, mode="w")["image"][:], batches[0]["image"])
    assert kept.value.errno == errno.EFBIG  # Its traceback, and so the first cache, is alive until here.


def test_the_progress_bar_shows_the_size(capsys):
    cache_preds(Model(), [{"image": torch.zeros(1000, 2500)}] * 2, cache_vars=["image"])
    assert re.search(r"2/2 .*cache_size=0\.02 GB", capsys.readouterr().err)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"loader": [(torch.ones(1),)]}, TypeError, "batches that are dicts"),
        ({"model": nn.Tanh(), "loader": [{"input": torch.ones(1)}]}, TypeError, "returns a dict"),
        ({"cache_vars": "shape"}, TypeError, r"\['shape'\]"),
        ({"n_extract": -1}, ValueError, "n_extract"),
    ],
)
def test_bad_arguments(loader, arguments, error, message):
    with pytest.raises(error, match=message):
        cache_preds(**{"model": Model(), "loader": loader, **arguments})


def test_memory_stays_within_the_budget(path):
    setup = """
        import torch
        from spillcache.compat import cache_preds
        class Model(torch.nn.Module):
            def forward(self, x):
                return {"y": x + 1}
        x = torch.zeros(100, 2500)
    """
    work = """
        preds = cache_preds(Model(), [{"x": x}] * 320, ["y"], path=sys.argv[1], budget_gb=0.02)
        assert preds["y"].nbytes == 320_000_000 and preds["y"][-1, -1] == 1
    """
    assert peak_growth_gb(setup, work, path) < 0.02 + SLACK_GB
