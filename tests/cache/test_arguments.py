"""Each argument of `SpillCache` does what it says, and a bad one is refused before anything is made."""

import math
import re
from pathlib import Path

import numpy as np
import psutil
import pytest

import spillcache
from spillcache import Field, SchemaError, SpillCache
from tests.cache.data import BUDGET_GB, fill
from tests.support import assert_same_bits, files_in


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("budget_gb", value) for value in (0, -1, math.nan, math.inf, "2GB", None, True)),
        *(("mode", value) for value in ("r", "", None)),
        *(("compression", value) for value in ("gzip", None, 5)),
        *(("checkpoint_s", value) for value in (-1, math.nan, "soon")),
        *(("threads", value) for value in (0, -2, 1.5)),
        *(("num_samples", value) for value in (-1, 2.5)),
        *(("attrs", value) for value in ({"model": object()}, {"ids": {1, 2}})),
        *(("fields", value) for value in ({"x": "float16"}, ["x"])),
        ("fingerprint", object()),
        ("keys", 1.5),
        ("exclude", 1.5),
        ("rank", 1),
        ("rank", -1),
        ("world_size", 0),
    ],
    ids=lambda value: re.sub(r" at 0x\w+", "", str(value)),
)
def test_a_bad_argument_is_named_and_leaves_nothing_behind(path, name, value):
    with pytest.raises((ValueError, TypeError), match=name):
        SpillCache(path, **{name: value})
    assert not path.exists()


def test_a_bad_argument_does_not_cost_the_cache_it_would_have_replaced(path):
    with SpillCache(path) as cache:
        expected = fill(cache, [0])
    with pytest.raises((ValueError, TypeError), match="attrs"):
        SpillCache(path, mode="w", attrs={"model": object()})
    assert_same_bits(spillcache.open(path)["x"], expected)


def test_a_url_is_not_mistaken_for_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for url in Path("s3://bucket/preds.zarr"), "s3:/bucket/preds.zarr", "nothing://bucket/preds.zarr":
        with pytest.raises(ValueError, match="URL"):
            SpillCache(url)
    assert not list(tmp_path.iterdir())


def test_the_home_folder_is_expanded_and_parents_are_created(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    with SpillCache("~/runs/today/preds.zarr") as cache:
        expected = fill(cache, [0])
    assert_same_bits(spillcache.open(tmp_path / "runs/today/preds.zarr")["x"], expected)
    assert_same_bits(spillcache.open("~/runs/today/preds.zarr")["x"], expected)


def test_a_relative_path_survives_a_change_of_folder(tmp_path, monkeypatch):
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path)
    with SpillCache("preds.zarr") as cache:
        monkeypatch.chdir("elsewhere")
        expected = fill(cache, [0])
    view = spillcache.open("../preds.zarr")
    monkeypatch.chdir(tmp_path)
    assert_same_bits(view["x"], expected)
    assert not list((tmp_path / "elsewhere").iterdir())


def test_attrs_come_back_as_they_were_given(path):
    attrs = {"model": "ré-50", "layers": [1, 2], "run": {"lr": 0.1, "seed": None}, "version": "mine"}
    given = dict(attrs)
    with SpillCache(path, attrs=given) as cache:
        given["model"] = "changed later"
        fill(cache, [0])
        assert cache.view().attrs == attrs
    assert spillcache.open(path).attrs == attrs


def test_a_budget_too_small_for_the_fields_names_one_that_works():
    batch = {f"f{number}": np.zeros((2, 3)) for number in range(500)}
    with SpillCache(budget_gb=0.001) as cache, pytest.raises(ValueError, match="budget_gb") as error:
        cache.append(batch)
    least = max(float(number) for number in re.findall(r"\d+\.\d+", str(error.value)))
    assert least <= 0.016
    with SpillCache(budget_gb=least) as cache:
        cache.append(batch)
        assert len(cache.view().fields) == 500


@pytest.mark.parametrize("local_ranks", [1, 3])
def test_an_automatic_budget_is_a_share_of_a_quarter_of_the_free_memory(path, monkeypatch, local_ranks):
    memory = psutil.virtual_memory()._replace(available=local_ranks * 120_000_000)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(local_ranks))
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)
    with SpillCache(path, budget_gb="auto") as cache:
        fill(cache, range(15))
        assert not cache.stats().spilled
        fill(cache, range(15, 35))
        assert cache.stats().spilled
    assert cache.stats().peak_ram_gb <= 0.03


def test_compression_trades_size_and_never_values(tmp_path):
    after_relu = np.random.default_rng(0).standard_normal((4000, 256), dtype=np.float32).clip(0)
    sizes = {}
    for compression in ("none", "fast", "small"):
        with SpillCache(tmp_path / compression, compression=compression) as cache:
            cache.append(after_relu)
        assert_same_bits(spillcache.open(tmp_path / compression)["output"], after_relu)
        sizes[compression] = sum(files_in(tmp_path / compression).values())
    assert sizes["small"] <= sizes["fast"] < after_relu.nbytes <= sizes["none"]
    assert sizes["small"] < 0.7 * after_relu.nbytes


@pytest.mark.parametrize("threads", [1, 5])
def test_any_number_of_threads_writes_the_same_values(path, threads):
    with SpillCache(path, budget_gb=BUDGET_GB, threads=threads) as cache:
        expected = fill(cache, range(40))
    assert_same_bits(spillcache.open(path)["x"], expected)


class TestKeysAndExclude:
    @staticmethod
    def stored(**options):
        x = np.zeros((2, 3))
        with SpillCache(**options) as cache:
            cache.append({"logits": x, "logits_aux": x, "hidden": (x, x, x), "head": {"a": x, "b": {"c": x}}})
        return list(cache.view().fields)

    @pytest.mark.parametrize(
        ("options", "expected"),
        [
            ({"keys": ["logits"]}, ["logits"]),
            ({"keys": "logits"}, ["logits"]),
            ({"keys": ["logits*"]}, ["logits", "logits_aux"]),
            ({"keys": ["head"]}, ["head/a", "head/b/c"]),
            ({"keys": ["hidden/2", "head/b"]}, ["hidden/2", "head/b/c"]),
            ({"keys": ["hidden/[01]"]}, ["hidden/0", "hidden/1"]),
            ({"keys": (key for key in ["logits"])}, ["logits"]),
            ({"exclude": ["h*"]}, ["logits", "logits_aux"]),
            ({"exclude": ["hidden", "head/b", "logits", "absent*"]}, ["logits_aux", "head/a"]),
            ({"keys": ["hidden"], "exclude": "hidden/1"}, ["hidden/0", "hidden/2"]),
        ],
    )
    def test_select_fields(self, options, expected):
        assert self.stored(**options) == expected

    def test_a_key_that_matches_nothing_lists_the_paths_there_are(self):
        with pytest.raises(ValueError, match="logit_") as error:
            self.stored(keys=["hidden", "logit_"])
        assert "logits_aux" in str(error.value)
        assert "head" in str(error.value)

    @pytest.mark.parametrize("options", [{"keys": ["x"]}, {"exclude": ["extra*"]}])
    def test_what_is_left_out_is_never_looked_at(self, options):
        with SpillCache(**options) as cache:
            cache.append({"x": np.arange(2), "extra": object()})
            cache.append({"x": np.arange(2, 5), "extra2": {"ragged": np.zeros(7)}})
        assert list(cache.view()) == ["x"]
        assert_same_bits(cache.view()["x"], np.arange(5))

    def test_a_path_that_looks_like_a_pattern_selects_itself(self):
        with SpillCache(keys=["acc[top5]"], fields={"acc[top5]": Field(dtype="float16")}) as cache:
            cache.append({"acc[top5]": np.ones(2), "other": np.ones(2)})
        assert_same_bits(cache.view()["acc[top5]"], np.ones(2, np.float16))


def test_every_error_shares_a_base_and_a_fitting_built_in():
    built_ins = {
        SchemaError: ValueError,
        spillcache.CacheExistsError: FileExistsError,
        spillcache.CacheNotFoundError: FileNotFoundError,
        spillcache.WriteError: OSError,
    }
    for error, built_in in built_ins.items():
        assert issubclass(error, spillcache.SpillCacheError)
        assert issubclass(error, built_in)
