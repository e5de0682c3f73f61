"""Whatever a batch holds, the cache gets the values that the device will have computed."""

from importlib.util import find_spec

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import spillcache
from spillcache import Field, Rows, SpillCache
from tests.batch.cuda_torch.data import BUDGET_GB, batch, fill
from tests.support import assert_same_bits, assert_same_rows, assert_same_tree

DTYPES = "bool uint8 int8 int16 int32 int64 uint16 uint32 uint64 float16 float32 float64 complex64 complex128"
# A GPU machine may have little else installed.
needs_ml_dtypes = pytest.mark.skipif(not find_spec("ml_dtypes"), reason="needs ml_dtypes")
BFLOAT16 = pytest.param(torch.bfloat16, marks=needs_ml_dtypes)


def stored(batches, **options):
    with SpillCache(budget_gb=BUDGET_GB, **options) as cache:
        for outputs in batches:
            cache.append(outputs)
    return cache.view()


@pytest.mark.parametrize(
    "names",
    [DTYPES, pytest.param("bool bfloat16 float8_e4m3fn float8_e5m2 int64", marks=needs_ml_dtypes)],
    ids=["NumPy's", "ml_dtypes'"],
)
def test_every_dtype_side_by_side_at_odd_sizes(gpu, names):
    def typed(number, name):
        x = 100 * batch(number, rows=7)[:, :333]
        return x > 50 if name == "bool" else x.to(getattr(torch, name))

    batches = [{name: typed(number, name) for name in names.split()} for number in range(8)]
    view = stored({name: gpu.put(x) for name, x in outputs.items()} for outputs in batches)
    for number, outputs in enumerate(batches):
        assert_same_tree(view.batches[number], outputs)


@needs_ml_dtypes
def test_bfloat16_keeps_its_bits(gpu):
    x = torch.tensor([[float("nan"), -0.0, 1e30]], dtype=torch.bfloat16)
    assert_same_bits(stored([gpu.put(x)])["output"], x)


LAYOUTS = {
    "transposed": lambda x: x.T,
    "stepped": lambda x: x[::2, 1::3],
    "one column": lambda x: x[:, 5],
    "expanded": lambda x: x[:, :1].expand(-1, 9),
    "conjugate": lambda x: x.view(torch.complex64).conj(),
    "negative": lambda x: x.view(torch.complex64).conj().imag,
    "no rows": lambda x: x[:0],
    "no columns": lambda x: x[:, :0],
}


@pytest.mark.parametrize("rows", [6, 700, 5000], ids=["small", "in pieces", "larger than the ring"])
@pytest.mark.usefixtures("small_pieces")
def test_any_strides(gpu, rows):
    x = batch(0, rows)
    for name, layout in LAYOUTS.items():
        view = stored([{name: layout(gpu.put(x))}])
        assert_same_bits(view[name], layout(x))


@pytest.mark.parametrize("rows", [6, 700, 5000], ids=["small", "in pieces", "larger than the ring"])
@pytest.mark.parametrize("dtype", [torch.float16, BFLOAT16])
@pytest.mark.usefixtures("small_pieces")
def test_casts(gpu, dtype, rows):
    with SpillCache(budget_gb=BUDGET_GB, fields={"output": Field(dtype=dtype)}) as cache:
        expected = fill(cache, gpu, range(3), rows)
    assert_same_bits(cache.view()["output"], expected.to(dtype))


def test_time_major_batches_and_fields_with_their_own_row_count(gpu):
    states, nodes = torch.randn(3, 5, 2, 4), torch.randn(3, 11, 4)
    fields = {"states": Field(batch_dim=1), "nodes": Field(per_sample=False)}
    pairs = zip(states, nodes, strict=True)
    view = stored(({"states": gpu.put(x), "nodes": gpu.put(y)} for x, y in pairs), fields=fields)
    assert_same_bits(view["states"], torch.cat([x.transpose(0, 1) for x in states]))
    assert_same_bits(view["nodes"], nodes.flatten(0, 1))


@pytest.mark.parametrize("dense_batches", [1, 30], ids=["in the ring", "after a spill"])
def test_a_field_that_turns_ragged(gpu, dense_batches):
    batches = [batch(number) for number in range(dense_batches)] + [batch(98)[:, :7], batch(99)[:3, :900]]
    assert_same_rows(stored(map(gpu.put, batches))["output"], [row for x in batches for row in x])


@pytest.mark.parametrize("mask_on_device", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, BFLOAT16, torch.complex128, torch.bool])
def test_masked_rows(gpu, dtype, mask_on_device):
    generator = torch.Generator().manual_seed(0)
    padded = (torch.rand(3, 4, 50, 300, generator=generator) * 9).floor().to(dtype)
    masks = torch.rand(3, 4, 50, generator=generator) < 0.6
    masks[1, 2] = False
    given_masks = map(gpu.put, masks) if mask_on_device else masks
    view = stored(Rows(gpu.put(x), mask=mask) for x, mask in zip(padded, given_masks, strict=True))
    expected = [x[mask] for x, mask in zip(padded.flatten(0, 1), masks.flatten(0, 1), strict=True)]
    assert_same_rows(view["output"], expected)


def test_rows_cut_by_lengths(gpu):
    flat, lengths = batch(0, rows=9), torch.tensor([4, 0, 5])
    view = stored([Rows(gpu.put(flat), lengths=lengths), Rows(gpu.put(flat), lengths=gpu.put(lengths))])
    assert_same_rows(view["output"], 2 * flat.split(lengths.tolist()))


@pytest.mark.usefixtures("small_pieces")
@pytest.mark.parametrize("kept", [None, "runs", "scattered"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_topk(gpu, dtype, kept):
    x = torch.randn(2, 16, 50_000, generator=torch.Generator().manual_seed(0)).to(dtype)
    places = torch.arange(32).reshape(2, 16)
    mask = {None: places >= 0, "runs": places % 16 < 13, "scattered": places % 3 < 2}[kept]
    top = stored([Rows(gpu.put(x), mask=mask) if kept else gpu.put(x)], fields={"output": Field(topk=8)})
    values, indices, total = (field.joined[:] for field in top.fields.values())
    assert (indices.dtype, top["output/indices"].stored_dtype) == (np.int64, np.uint16)
    assert_same_bits(values, x[mask].topk(8).values)
    assert_same_bits(np.take_along_axis(x[mask].numpy(), indices, 1), values)
    np.testing.assert_allclose(total, x[mask].double().logsumexp(-1), rtol=1e-6)


def test_integers_are_narrowed_or_refused_by_their_own_append(gpu):
    with SpillCache(fields={"output": Field(dtype="uint16")}) as cache:
        cache.append(gpu.put(torch.tensor([0, 65_535])))
        with pytest.raises(spillcache.SchemaError, match=r"batch 1.*uint16.*-100"):
            cache.append(gpu.put(torch.tensor([5, -100])))
        cache.append(gpu.put(torch.tensor([7])))
    assert_same_bits(cache.view()["output"], np.int64([0, 65_535, 7]))


def test_every_kind_of_leaf_in_a_batch_larger_than_the_ring(gpu):
    x, mask = batch(0, rows=3000), batch(1, rows=3000) < 0.5
    on = gpu.put(x)
    outputs = {"x": on, "host": x, "loss": on[0, 0], "kept": Rows(on, mask=mask), "none": on[:, :0]}
    view = stored(
        [
            outputs
            | {"mixed": Rows([on[0, :3], x[1, :2], on[2, :1]] + [x[0, :0]] * 2997), "name": ["a"] * 3000}
        ]
    )
    assert_same_tree({key: view[key] for key in ("x", "host", "loss")}, {"x": x, "host": x, "loss": x[0, :1]})
    assert_same_bits(view["kept"].joined, x[mask])
    assert_same_bits(view["mixed"].joined, torch.cat([x[0, :3], x[1, :2], x[2, :1]]))


def test_rows_of_dicts(gpu):
    images = [{"boxes": torch.rand(n, 4), "score": torch.rand(())} for n in (1, 0, 3)]
    moved = [{key: gpu.put(x) for key, x in image.items()} for image in images]
    assert_same_rows(stored([Rows(moved[:2]), Rows(moved[2:])]).samples, images)


def test_host_leaves_beside_device_leaves_are_copied_before_append_returns(gpu):
    labels, ids, words, tokens, mask = torch.empty(2), np.empty(2, np.int8), [], [], torch.empty(2, 3)
    with SpillCache(fields={"extra": Field(optional=True)}) as cache:
        for n in range(4):
            labels[:], ids[:], words[:], tokens[:] = n, n, [f"é{n}", ""], [[n] * n, [n]]
            mask[:] = torch.arange(3) < n
            x = gpu.put(torch.full((2, 3), float(n)))
            outputs = {"x": x, "loss": x.sum(), "kept": Rows(x, mask=mask), "extra": x if n % 2 else None}
            cache.append(
                outputs | {"labels": labels, "ids": ids, "words": words, "tokens": tokens, "step": n}
            )
    view = cache.view()
    assert view["x"][:, 0].tolist() == view["labels"][:].tolist() == view["ids"][:].tolist()
    assert view["ids"][:].tolist() == [0, 0, 1, 1, 2, 2, 3, 3]
    assert view["loss"][:].tolist() == [0, 6, 12, 18]
    assert view["step"][:].tolist() == [0, 1, 2, 3]
    assert list(view["words"]) == ["é0", "", "é1", "", "é2", "", "é3", ""]
    assert [row.tolist() for row in view["tokens"]] == [[], [0], [1], [1], [2, 2], [2], [3, 3, 3], [3]]
    assert [row.tolist() for row in view["kept"]] == [[n] * n for n in range(4) for _ in range(2)]
    assert [row is None for row in view["extra"]] == [True, True, False, False] * 2


@pytest.mark.parametrize("index_on_device", [False, True])
def test_an_index(gpu, index_on_device):
    x, index = batch(0, rows=6), torch.empty(2, dtype=torch.int64)
    with SpillCache(num_samples=6) as cache:
        for positions in ([4, 1], [0, 5], [3, 2]):
            index[:] = torch.tensor(positions)
            cache.append(gpu.put(x[index]), index=gpu.put(index) if index_on_device else index)
    assert cache.view().complete
    assert_same_bits(cache.view()["output"], x)


def test_one_batch_on_two_devices(gpu):
    x, y = batch(0), batch(1)
    view = stored([{"x": gpu.put(x, device=0), "y": gpu.put(y, device=1)}])
    assert_same_tree(view, {"x": x, "y": y})


def test_batches_from_a_side_stream(gpu):
    with SpillCache(budget_gb=BUDGET_GB) as cache:
        expected = [fill(cache, gpu, [0])]
        with gpu.side_stream():
            expected.append(fill(cache, gpu, [1]))
        expected.append(fill(cache, gpu, [2]))
    assert_same_bits(cache.view()["output"], torch.cat(expected))


def test_batches_may_come_from_inside_and_outside_inference_mode(gpu):
    with SpillCache(budget_gb=BUDGET_GB) as cache:
        with torch.inference_mode():
            first = fill(cache, gpu, range(3))
        rest = fill(cache, gpu, range(3, 6))
    assert_same_bits(cache.view()["output"], torch.cat([first, rest]))


def test_predict(gpu, path):
    x = batch(0, rows=50)
    loader = DataLoader(x, batch_size=8, shuffle=True)
    view = spillcache.predict(
        torch.nn.Identity(), loader, path, step=lambda model, rows: gpu.put(rows) * 2, progress=False
    )
    assert_same_bits(view["output"], x * 2)


def test_a_lazy_array_beside_a_device_leaf_takes_its_turn(gpu):
    x = batch(0)
    lazy = stored([x])["output"] * 2
    view = stored([{"a": gpu.put(x), "b": x}, {"a": gpu.put(x), "b": lazy}, {"a": gpu.put(x), "b": x}])
    assert_same_tree(view, {"a": torch.cat([x, x, x]), "b": torch.cat([x, x * 2, x])})
