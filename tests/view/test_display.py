"""What caches, views and arrays show at a prompt and in a notebook."""

import re
from html.parser import HTMLParser

import numpy as np
import pytest

import spillcache
from tests.lazy.caches import BFLOAT16, noise, store
from tests.support import files_in

HEADINGS = ["field", "dtype", "shape", "size", "on disk", "ratio"]
MARKUP = "<b onclick=\"f('&lt;')\">"
CONTROL = "a\x1b[2J\r\n\u202eb"


class Page(HTMLParser):
    """What a browser would make of an object's HTML: its elements, its text, and its table's rows."""

    def __init__(self, shown):
        super().__init__()
        self.elements, self.rows, self.text, self._open = set(), [], "", []
        self.feed(shown._repr_html_())
        self.close()
        assert not self._open

    def handle_starttag(self, tag, attrs):
        self._open.append(tag)
        self.elements.add((tag, *attrs))
        if tag == "tr":
            self.rows.append([])
        elif tag in ("th", "td"):
            self.rows[-1].append("")

    def handle_endtag(self, tag):
        assert self._open.pop() == tag

    def handle_data(self, data):
        if "style" not in self._open:
            self.text += data
        if {"th", "td"} & set(self._open):
            self.rows[-1][-1] += data


def text_table(shown):
    """The filled cells of each line under the title. The first keeps its depth in the tree."""
    lines = [line.removeprefix("  ") for line in repr(shown).splitlines()[1:]]
    return [re.split(r"(?<=\S) {2,}", line) for line in lines if not line.startswith(("attrs:", "and "))]


def html_table(shown):
    return [[cell for cell in row if cell] for row in Page(shown).rows]


def html_text(shown):
    return Page(shown).text


def shards(array):
    return [file for file in files_in(array) if file.name != "zarr.json"]


def title(shown):
    return repr(shown).splitlines()[0]


either_table = pytest.mark.parametrize("table", [text_table, html_table])
either_text = pytest.mark.parametrize("text", [repr, html_text])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("display") / "preds.zarr"
    fields = {"nodes": spillcache.Field(per_sample=False), "score": spillcache.Field(optional=True)}
    with spillcache.SpillCache(folder, fields=fields, attrs={"model": "tiny", "epoch": 3}) as cache:
        for width in (2, 6):
            hidden = (np.zeros((600, 100), BFLOAT16), np.ones((600, width), np.int16))
            cache.append(
                {
                    "logits": noise(600, 250),
                    "encoder": {"hidden": hidden, "name": ["abcde"] * 600},
                    "loss": 0.5,
                    "nodes": np.ones((7, 3), np.uint8),
                    "score": np.ones(600) if width == 2 else None,
                }
            )
    return folder


@pytest.fixture
def view(folder):
    return spillcache.open(folder)


@either_table
def test_a_view_shows_its_tree_with_dtypes_shapes_and_sizes(view, table):
    headings, *rows = table(view)
    assert headings == HEADINGS
    assert [row[:4] for row in rows] == [
        ["logits", "float32", "(1200, 250)", "1.2 MB"],
        ["encoder/"],
        ["  hidden/"],
        ["    0", "bfloat16", "(1200, 100)", "240 kB"],
        ["    1", "int16", "(1200, ?)", "9.6 kB"],
        ["  name", "str", "(1200,)", "6 kB"],
        ["loss", "float64", "(2,)", "16 B"],
        ["nodes", "uint8", "(14, 3)", "42 B"],
        ["score", "float64", "(1200,)", "4.8 kB"],
    ]
    assert [row[-1] for row in rows[-3:]] == ["per batch", "not per sample", "optional"]


@either_table
def test_branches_with_the_same_keys_inside_are_kept_apart(path, table):
    with spillcache.SpillCache(path) as cache:
        cache.append({side: {"out": {"x": np.ones(2)}} for side in ("a", "b")})
    assert [row[0] for row in table(cache.view())[1:]] == ["a/", "  out/", "    x", "b/", "  out/", "    x"]


@either_table
def test_the_size_on_disk_and_the_ratio_are_those_of_the_files(path, table):
    view = store(path, {"x": np.round(noise(1000, 1000))}, 1000)
    disk_nbytes = sum(file.stat().st_size for file in shards(path / "x"))
    *_, total, disk, ratio = table(view)[1]
    assert 1e5 < disk_nbytes < 3e6
    assert total == "4 MB"
    number, unit = disk.split()
    assert float(number) * {"kB": 1e3, "MB": 1e6}[unit] == pytest.approx(disk_nbytes, rel=0.01)
    assert float(ratio.removesuffix("x")) == pytest.approx(4e6 / disk_nbytes, rel=0.01)
    assert f"{disk} on disk ({ratio})" in repr(view["x"])


@either_text
def test_a_view_shows_its_place_counts_state_and_attrs(view, folder, text):
    for fact in ("CacheView", str(folder), "1,200 samples", "2 batches", '{"model": "tiny", "epoch": 3}'):
        assert fact in text(view)
    assert re.search(r"\bfinished", text(view))
    assert not re.search("unfinished|indexed|parts", text(view).replace(str(folder), ""))


@either_text
def test_a_view_of_ranks_counts_repeats_once_and_says_what_is_missing(path, text):
    for rank, index in enumerate([[0, 3], [1, 0]]):
        with spillcache.SpillCache(path, rank=rank, world_size=3, num_samples=5) as cache:
            cache.append(np.ones(2), index=index)
    shown = text(spillcache.open(path, partial=True))
    for fact in ("3 samples", "2 parts", "indexed", "unfinished", "rank 2", "missing: 2, 4"):
        assert fact in shown


@either_table
def test_a_subset_shows_its_own_rows_and_only_per_sample_fields(view, table):
    subset = view.take([5, 1, 900])
    rows = {row[0]: row for row in table(subset)}
    assert rows["logits"][2:4] == ["(3, 250)", "3 kB"]
    assert not {"loss", "nodes"} & set(rows)
    assert "3 samples taken of 1,200" in title(subset)
    assert "batches" not in title(subset)


@either_text
@pytest.mark.parametrize(
    ("pick", "facts"),
    [
        (lambda v: v["logits"], ["LazyArray", "logits", "float32 (1200, 250)", "1.2 MB"]),
        (lambda v: v["encoder/name"], ["LazyArray", "encoder/name", "str (1200,)", "6 kB"]),
        (lambda v: v["encoder/hidden/1"], ["RaggedArray", "encoder/hidden/1", "int16 (1200, ?)", "9.6 kB"]),
        (lambda v: v["encoder/hidden/1"].joined, ["LazyArray", "int16 (4800,)", "9.6 kB"]),
        (lambda v: v["encoder/hidden/1"].padded(0), ["LazyArray", "int16 (1200, 6)", "14.4 kB"]),
        (lambda v: v["logits"] > 0, ["LazyArray", "bool (1200, 250)", "300 kB"]),
        (lambda v: v["loss"], ["float64 (2,)", "per batch"]),
        (lambda v: v["score"], ["RaggedArray", "optional"]),
    ],
    ids=["dense", "strings", "ragged", "joined", "padded", "expression", "per batch", "optional"],
)
def test_an_array_shows_its_kind_dtype_shape_and_size(view, pick, facts, text):
    shown = text(pick(view))
    assert [fact for fact in facts if fact not in shown] == []
    assert "\n" not in shown


def test_branches_samples_and_batches_say_what_they_hold(view):
    assert repr(view["encoder/name"]) in repr(view["encoder"])
    assert repr(view["logits"]) in repr(view.fields)
    assert "1,200 samples" in repr(view.samples)
    assert "2 batches" in repr(view.batches)


@either_table
def test_a_writer_shows_its_state_and_a_ratio_only_once_all_is_on_disk(path, table):
    with spillcache.SpillCache(path, budget_gb=0.05) as cache:
        assert re.fullmatch(r"<SpillCache .*: open, .* of 50 MB in RAM, 0 samples, 0 batches>", repr(cache))
        assert table(cache) == []
        cache.append({"x": noise(1000, 100)})
        assert "1,000 samples, 1 batch>" in title(cache)
        assert table(cache) == [HEADINGS, ["x", "float32", "(1000, 100)", "400 kB"]]
        cache.flush()
        assert table(cache)[1][-1].endswith("x")
        cache.append({"x": noise(1000, 100)})
        assert table(cache)[1][2:4] == ["(2000, 100)", "800 kB"]
        assert not table(cache)[1][-1].endswith("x")
    assert re.search(r": closed, .* 2,000 samples, 2 batches, finished>", title(cache))
    assert table(cache) == table(spillcache.open(path))


@either_text
def test_a_writer_that_an_error_ended_is_shown_as_unfinished(path, text):
    cache = spillcache.SpillCache(path)
    with pytest.raises(spillcache.SchemaError), cache:
        cache.append({"x": object()})
    assert "closed" in text(cache)
    assert "unfinished" in text(cache)


@either_text
def test_showing_a_temporary_cache_does_not_write_it(tmp_path, text):
    with spillcache.SpillCache(tmp_dir=tmp_path) as cache:
        cache.append({"x": noise(3, 2)})
        assert "(temporary)" in text(cache)
        assert "(3, 2)" in text(cache.view())
    assert not list(tmp_path.iterdir())


def test_nothing_is_read_or_computed_to_show_anything(view, reads):
    calls = []
    mapped = view["logits"].map(lambda block: calls.append(block) or block)
    everything = [view, view.take([3, 1]), *view.fields.values(), view["logits"] * 2, mapped]
    reads.clear()
    calls.clear()
    for shown in everything:
        repr(shown)
        shown._repr_html_()
    assert (reads, calls) == ([], [])
    mapped[700]
    assert reads
    assert calls


def test_an_indexed_view_is_shown_even_if_its_fields_cannot_be_read(path):
    before = repr(store(path, {"x": noise(3, 2)}, index=[2, 0, 1]))
    for file in shards(path / "x"):
        file.unlink()
    view = spillcache.open(path)
    assert repr(view) == before
    with pytest.raises(spillcache.CorruptCacheError):
        view["x"][0]


def things_named(name, path):
    """A writer, a view and both kinds of array, with `name` in a key, a parent's key and the attrs."""
    with spillcache.SpillCache(path, attrs={name: name}) as cache:
        cache.append({name: {name: np.ones(2)}, f"r{name}": [[1], [2, 3]]})
    view = spillcache.open(path)
    return [cache, view, view[name][name], view[f"r{name}"]]


def test_markup_in_keys_attrs_and_the_path_is_shown_as_text(tmp_path):
    marked, plain = things_named(MARKUP, tmp_path / "&amp;"), things_named("plain", tmp_path / "plain")
    for shown, like in zip(marked, plain, strict=True):
        assert Page(shown).elements == Page(like).elements
        assert MARKUP in html_text(shown)
    view = marked[1]
    assert [row[0] for row in html_table(view)[1:]] == [f"{MARKUP}/", f"  {MARKUP}", f"r{MARKUP}"]
    assert str(tmp_path / "&amp;") in html_text(view)
    assert "<b onclick=" in html_text(view).partition("attrs:")[2]


@either_text
def test_control_characters_in_keys_and_attrs_are_spelled_out(tmp_path, text):
    odd, plain = things_named(CONTROL, tmp_path / "odd"), things_named("plain", tmp_path / "plain")
    for shown, like in zip(odd, plain, strict=True):
        lines = text(shown).split("\n")
        assert len(lines) == len(text(like).split("\n"))
        assert all(line.isprintable() for line in lines)
        assert r"a\x1b[2J\r\n\u202eb" in text(shown)


@either_text
def test_many_fields_and_long_attrs_are_cut_short(text):
    with spillcache.SpillCache(budget_gb=0.016, attrs={"notes": "word " * 10_000}) as cache:
        cache.append({f"layer{number}": np.ones(1) for number in range(100)})
    shown = text(cache.view())
    assert "layer59" in shown
    assert "layer60" not in shown
    assert "and 40 more fields" in shown
    assert len(shown) < 5000


def test_the_style_touches_nothing_else_in_a_notebook_and_leaves_colours_to_its_theme(view):
    (style,) = re.findall("<style>(.*?)</style>", view._repr_html_(), re.DOTALL)
    rules = re.findall(r"([^{}]+)\{([^{}]*)\}", re.sub(r"\([^()]*\)", "", style))
    assert rules
    for selectors, declarations in rules:
        assert all(selector.strip().startswith(".spillcache") for selector in selectors.split(","))
        assert set(re.findall(r"(?:color|background):([^;!]+)", declarations)) <= {"inherit", "none"}
