"""Fields whose rows differ in shape: when they arise, and every way to read them."""

import numpy as np
import pytest

import spillcache
from spillcache import LazyArray, RaggedArray, Rows, SpillCache
from tests.support import assert_same_bits, assert_same_rows, assert_same_tree


def block(*shape):
    return np.random.default_rng(shape).random(shape, dtype=np.float32) + 1


TOKENS = [block(length, 3) for length in (2, 0, 5, 1, 4)]


def padded(rows, value, side="right"):
    largest = np.max([row.shape for row in rows], axis=0)
    widths = [[(0, gap) if side == "right" else (gap, 0) for gap in largest - row.shape] for row in rows]
    return np.stack(
        [np.pad(row, width, constant_values=value) for row, width in zip(rows, widths, strict=True)]
    )


def test_attention_maps_each_keep_their_own_shape(store):
    short, long = block(2, 4, 3, 3), block(2, 4, 5, 5)
    maps = store(short, long)["output"]
    assert isinstance(maps, RaggedArray)
    assert_same_rows(maps, [*short, *long])
    assert np.asarray(maps.shapes).tolist() == [[4, 3, 3]] * 2 + [[4, 5, 5]] * 2


def test_token_batches_of_different_widths_gain_no_padding(store):
    narrow, wide = np.arange(6).reshape(2, 3), np.arange(10).reshape(2, 5)
    view = store(narrow, wide)
    assert_same_rows(view["output"], [*narrow, *wide])
    assert_same_bits(view["output"].joined, np.concatenate([*narrow, *wide]))
    assert_same_tree(view.batches, [list(narrow), list(wide)])


def test_a_batch_that_was_one_array_comes_back_as_one_array(store):
    batches = [block(2, 3), block(4, 5), block(1, 3)]
    assert_same_tree(store(*batches).batches, batches)


def test_rows_of_equal_size_but_different_shape_are_ragged(store):
    assert_same_rows(store(block(1, 2, 6), block(1, 3, 4))["output"], [*block(1, 2, 6), *block(1, 3, 4)])


def test_a_first_batch_with_no_boxes_may_be_followed_by_boxes(store):
    assert_same_rows(store(block(2, 0, 4), block(1, 3, 4))["output"], [*block(2, 0, 4), *block(1, 3, 4)])


@pytest.mark.parametrize("before", ["spilled", "committed", "closed"])
@pytest.mark.parametrize("shape", [(700, 30, 256), (3, 7000, 256)], ids=["small rows", "rows of many chunks"])
def test_a_field_may_turn_ragged_late(path, before, shape):
    dense, later = block(*shape), [block(2, 5, 256), block(1, *shape[1:])]
    cache = SpillCache(path, budget_gb=0.016)
    cache.append({"x": dense})
    assert cache.stats().spilled
    if before == "committed":
        cache.flush()
    elif before == "closed":
        cache.close()
        cache = SpillCache(path, budget_gb=0.016, mode="a")
    with cache:
        for batch in later:
            cache.append({"x": batch})
        live = cache.view()
    rows = [*dense, *later[0], *later[1]]
    for view in live, spillcache.open(path):
        assert_same_rows(view["x"], rows)
        assert_same_rows(view["x"][[-2, 1, -4]], [rows[-2], rows[1], rows[-4]])
        assert_same_bits(view["x"][1, 3:9, 90], rows[1][3:9, 90])
        assert_same_bits(view["x"].joined, np.concatenate(rows))
        assert_same_bits(view["x"].offsets, np.cumsum([0, *map(len, rows)]))


class TestRaggedArray:
    @pytest.fixture
    def tokens(self, store):
        return store(Rows(TOKENS[:3]), Rows(TOKENS[3:]))["output"]

    def test_describes_itself(self, tokens):
        assert (len(tokens), tokens.dtype) == (5, np.float32)
        assert_same_bits(tokens.shapes, np.array([row.shape for row in TOKENS]))
        assert_same_bits(tokens.offsets, np.array([0, 2, 2, 7, 8, 12]))
        assert "float32" in repr(tokens)

    def test_one_row_is_an_array_and_several_are_a_list(self, tokens):
        for position in (0, 1, -1, np.int64(2), np.array(3)):
            assert_same_bits(tokens[position], TOKENS[position])
        for key in (np.s_[:], np.s_[1:4], np.s_[::-2], np.s_[9:], [4, 0, 4, -3], [], np.arange(5) % 2 == 0):
            assert isinstance(tokens[key], list)
            assert_same_rows(tokens[key], [TOKENS[position] for position in np.arange(5)[key]])

    def test_part_of_a_row_is_what_numpy_gives(self, tokens):
        parts = (
            np.s_[:, 1],
            np.s_[-1,],
            np.s_[::-2, 1:],
            np.s_[..., 0],
            np.s_[1, 2],
            np.s_[[3, 0], None],
            (np.s_[7:],),
        )
        for part in parts:
            assert_same_bits(tokens[(2, *part)], TOKENS[2][part])
        assert_same_rows(tokens[2:4, :, 0], [row[:, 0] for row in TOKENS[2:4]])

    @pytest.mark.parametrize("key", [5, -6, [0, 5], (0, 2), (0, 0, 0, 0), np.ones(4, bool), 1.5], ids=str)
    def test_a_bad_position_is_an_index_error(self, tokens, key):
        with pytest.raises(IndexError):
            tokens[key]

    def test_rows_belong_to_the_reader(self, tokens):
        first, again = tokens[[0, 0]]
        first[:] = 0
        tokens[0][:] = 0
        assert_same_rows([again, tokens[0]], [TOKENS[0]] * 2)

    def test_it_never_becomes_one_array_by_accident(self, tokens):
        with pytest.raises((TypeError, ValueError), match="padded"):
            np.asarray(tokens)

    def test_joined_is_a_lazy_array_of_all_tokens(self, tokens):
        expected = np.concatenate(TOKENS)
        assert isinstance(tokens.joined, LazyArray)
        assert_same_bits(tokens.joined, expected)
        assert_same_bits(tokens.joined[[11, 0, 6], 1:], expected[[11, 0, 6], 1:])
        np.testing.assert_allclose(tokens.joined.mean(axis=0), expected.mean(axis=0, dtype=np.float64))

    def test_joined_refuses_rows_whose_other_axes_differ(self, store):
        with pytest.raises(ValueError, match=r"axes|shape"):
            store(Rows([block(2, 6), block(2, 6), block(4, 3)]))["output"].joined[:]

    @pytest.mark.parametrize("side", ["right", "left"])
    @pytest.mark.parametrize(
        "rows", [TOKENS, [block(2, 1, 4), block(2, 3, 2), block(1, 0, 0)]], ids=["1", "3"]
    )
    def test_padded_fills_up_to_the_largest_row(self, store, rows, side):
        array, expected = store(Rows(rows))["output"].padded(-100, side=side), padded(rows, -100, side)
        assert isinstance(array, LazyArray)
        assert_same_bits(array, expected)
        assert_same_bits(array[::-2, -1], expected[::-2, -1])

    def test_padded_refuses_a_side_or_a_value_that_it_cannot_honour(self, store):
        ids = store([[1], [2, 3]])["output"]
        with pytest.raises(ValueError, match="side"):
            ids.padded(0, side="middle")
        for value in (np.nan, 0.5):
            with pytest.raises((ValueError, TypeError), match="int64"):
                ids.padded(value)[:]


def test_part_of_a_row_reads_only_its_own_chunks(path):
    row = block(4000, 500)
    with SpillCache(path, compression="none") as cache:
        cache.append(Rows([row, row[:3]]))
    shard = max((path / "output" / "values").iterdir(), key=lambda file: file.stat().st_size)
    with shard.open("r+b") as file:
        file.seek(row.nbytes // 2)
        file.write(b"damage")
    rows = spillcache.open(path)["output"]
    assert_same_bits(rows[0, -5:, 90], row[-5:, 90])
    assert_same_bits(rows[0, [0, -1]], row[[0, -1]])
    with pytest.raises(spillcache.CorruptCacheError):
        rows[0]


def test_a_dense_field_answers_the_same_questions(store):
    x = block(4, 5, 3)
    dense, ragged = store({"dense": x, "ragged": Rows(list(x))}).values()
    assert isinstance(dense, LazyArray)
    for field in dense, ragged:
        assert_same_bits(field.shapes, np.array([[5, 3]] * 4))
        assert_same_bits(field.offsets, np.arange(0, 21, 5))
        assert_same_bits(field.joined, x.reshape(20, 3))
        assert_same_bits(field.joined[3:17:2, 1], x.reshape(20, 3)[3:17:2, 1])
        assert_same_bits(field.padded(0, side="left"), x)


@pytest.mark.parametrize("member", ["samples", "batches"])
def test_samples_and_batches_are_sequences(store, member):
    sequence = getattr(store(*({"x": np.array([number])} for number in range(5))), member)
    assert len(sequence) == 5
    assert [tree["x"].item() for tree in sequence] == [0, 1, 2, 3, 4]
    assert [tree["x"].item() for tree in reversed(sequence)] == [4, 3, 2, 1, 0]
    assert [tree["x"].item() for tree in sequence[1:4]] == [1, 2, 3]
    assert sequence[-2]["x"].item() == sequence[np.int64(3)]["x"].item() == 3
    for position in (5, -6):
        with pytest.raises(IndexError):
            sequence[position]


def test_a_batch_comes_back_as_an_array_or_a_list_as_it_was_appended(store):
    arrays = [np.ones((2, 3)), np.ones((1, 5))]
    view = store(*({"padded": array, "listed": Rows(list(array))} for array in arrays))
    for batch, array in zip(view.batches, arrays, strict=True):
        assert (type(batch["padded"]), type(batch["listed"])) == (np.ndarray, list)
        assert_same_bits(batch["padded"], array)
