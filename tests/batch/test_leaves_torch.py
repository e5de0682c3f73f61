"""Tensors of every dtype and form, torch's own containers, and reading tensors back."""

import ml_dtypes
import numpy as np
import pytest
import torch

from spillcache import Field, Rows
from tests.batch.refusal import assert_refused
from tests.support import assert_same_bits, assert_same_rows, assert_same_tree

DTYPES = [
    *(
        torch.int8,
        torch.int16,
        torch.int32,
        torch.int64,
        torch.uint8,
        torch.uint16,
        torch.uint32,
        torch.uint64,
    ),
    *(torch.float16, torch.float32, torch.float64, torch.complex64, torch.complex128, torch.bfloat16),
    *(
        torch.float8_e4m3fn,
        torch.float8_e5m2,
        torch.float8_e4m3fnuz,
        torch.float8_e5m2fnuz,
        *([torch.float8_e8m0fnu] if hasattr(torch, "float8_e8m0fnu") else []),
    ),
]
X = torch.arange(24.0).reshape(4, 3, 2) / 7
MASK = torch.tensor([[1, 1, 0], [0, 0, 0], [0, 1, 1], [1, 0, 1]])


@pytest.mark.parametrize("dtype", [torch.bool, *DTYPES], ids=str)
def test_every_dtype_keeps_its_bits_in_every_kind_of_field(store, dtype):
    high = 2 if dtype == torch.bool else 256
    raw = torch.randint(high, (4, 3, 32), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    x = raw.view(dtype)
    expected = {"dense": x, "strided": x.mT, "lone": x[0, 0, 0], "ragged": [x[0], x[1, :1], x[2, :0], x[3]]}
    view = store({**expected, "ragged": Rows(expected["ragged"]), "masked": Rows(x, mask=MASK)})
    expected["masked"] = [row.view(dtype) for row in raw[MASK.bool()].split(MASK.sum(1).tolist())]
    assert_same_tree(view.batches[0], expected)
    tensors = view.torch().batches[0]
    assert_same_tree(tensors, expected)
    assert {tensors["dense"].dtype, tensors["lone"].dtype, tensors["ragged"][0].dtype} == {dtype}


def test_a_dtype_that_this_torch_lacks_is_read_as_float32(store, monkeypatch):
    monkeypatch.delattr(torch, "float8_e8m0fnu", raising=False)
    scales = np.float32([2.0**-127, 1, 2.0**127])
    assert_same_bits(store(scales.astype(ml_dtypes.float8_e8m0fnu)).torch()["output"][:], scales)


def test_tensors_in_every_form(store):
    z = torch.complex(X, X + 1)
    batch = {
        "needs grad": X.clone().requires_grad_() * 2,
        "parameter": torch.nn.Parameter(X),
        "channels last": X[..., None].expand(4, 3, 2, 5).contiguous(memory_format=torch.channels_last),
        "expanded": X[:1].expand(4, 3, 2),
        "offset": X[:, 1:, 1],
        "conjugate": z.conj(),
        "negated": z.conj().imag,
        "no columns": X[:, :0],
    }
    assert_same_tree(store(batch), batch)


def test_tensors_and_arrays_may_alternate(store):
    assert_same_bits(store(X, X.numpy(), X)["output"], torch.cat([X] * 3))


def test_the_result_of_topk_is_named(store):
    top = X.topk(2, dim=1)
    assert_same_tree(store({"top": top}), {"top": {"values": top.values, "indices": top.indices}})


def test_the_result_of_topk_is_two_fields_under_one_mask(store):
    top, mask = X[:2, :2].topk(2), torch.tensor([[True, True], [True, False]])
    expected = {"values": [top.values[0], top.values[1, :1]], "indices": [top.indices[0], top.indices[1, :1]]}
    assert_same_tree(store(Rows(top, mask=mask)), expected)


@pytest.mark.parametrize("dtype", [torch.int64, torch.uint32, torch.uint64], ids=str)
def test_integer_tensors_are_narrowed_if_they_fit(store, dtype):
    fits, too_large = torch.tensor([0, 65_535]).to(dtype), torch.tensor([0, 65_536]).to(dtype)
    fields = {"output": Field(dtype=torch.uint16)}
    stored = store(fits, fields=fields)["output"]
    assert stored.stored_dtype == np.uint16
    assert_same_bits(stored, fits)
    assert_refused(too_large, "uint16", "65536", good=fits, fields=fields)


def test_a_list_of_lone_tensors_is_one_number_per_sample(store):
    scores = list(X[:, 0, 0])
    assert_same_bits(store({"x": X, "score": scores})["score"], X[:, 0, 0])
    assert_same_bits(store(Rows(scores))["output"], X[:, 0, 0])


def test_a_squeezed_last_batch_is_one_row(store):
    score = X[:, :1, 0]
    assert_same_bits(store(score[:3].squeeze(), score[3:].squeeze())["output"], score[:, 0])


@pytest.mark.parametrize("name", ["float16", "bfloat16", "float32"])
@pytest.mark.parametrize("spell", [str, lambda name: getattr(torch, name)], ids=["string", "torch.dtype"])
def test_rounding_gives_what_torch_gives(store, name, spell):
    x = torch.cat(
        [X.flatten(), torch.tensor([65_519 if name == "float16" else 1e30, -0.0, float("inf"), 1e-30])]
    )
    batch = {"tensor": x, "array": x.numpy(), "double": x.double(), "rows": Rows(x, lengths=[1] * len(x))}
    view = store(batch, fields={"*": Field(dtype=spell(name))})
    rounded = x.to(getattr(torch, name))
    assert_same_tree(
        view, {"tensor": rounded, "array": rounded, "double": rounded, "rows": list(rounded[:, None])}
    )


def test_masks_and_lengths_may_be_tensors_or_arrays(store):
    lengths = MASK.sum(1)
    view = store(
        {
            "tensor by array": Rows(X, mask=MASK.numpy()),
            "array by tensor": Rows(X.numpy(), mask=MASK.bool()),
            "float mask": Rows(X, mask=MASK.float()),
            "lengths": Rows(X[MASK.bool()], lengths=lengths),
        }
    )
    for rows in view.values():
        assert_same_rows(rows, list(X[MASK.bool()].split(lengths.tolist())))


def test_a_torch_view_reads_tensors_everywhere_and_leaves_strings_alone(store):
    view = store({"x": X, "rows": Rows(X, mask=MASK), "id": list("abcd"), "loss": X.sum()})
    tensors = view.torch()
    reads = [
        *(
            tensors["x"][1],
            tensors["x"][1, 0, 0],
            tensors["x"][::-1],
            next(iter(tensors["x"])),
            tensors["loss"][0],
        ),
        *(tensors["rows"][0], tensors["rows"][0, :, 1], tensors["rows"][1:][0], next(iter(tensors["rows"]))),
        *(tensors["rows"].joined[:], tensors["rows"].padded(0)[:], tensors["x"].joined[:]),
        *(tensors.samples[0]["x"], tensors.batches[0]["rows"][0], tensors.fields["x"][0]),
        *(view["x"].torch()[0], view["rows"].torch()[0]),
    ]
    assert [type(read) for read in reads] == [torch.Tensor] * len(reads)
    assert_same_tree(tensors.samples[3], {"x": X[3], "rows": X[3, [0, 2]], "id": "d"})
    assert_same_bits(tensors["x"][::-1], X.flip(0))
    assert isinstance(view["x"][0], np.ndarray)


def test_a_torch_view_reads_to_the_device_it_was_given(store):
    view = store({"x": X, "rows": Rows(X, mask=MASK)}).torch("meta")
    assert view["x"][:2].is_meta
    assert view.samples[0]["rows"].is_meta


@pytest.mark.filterwarnings("ignore:.*(nested tensors|Sparse|quantize|ComplexHalf)")
@pytest.mark.parametrize(
    ("make", "kind"),
    [
        (lambda: X.to_sparse(), "sparse"),
        (lambda: X[:, 0].to_sparse_csr(), "sparse"),
        (lambda: torch.quantize_per_tensor(X, 0.1, 0, torch.qint8), "quantized"),
        (lambda: Rows(torch.nested.nested_tensor(list(X)), mask=MASK), "nested"),
        (lambda: Rows([torch.nested.nested_tensor(list(X), layout=torch.jagged)] * 4), "nested"),
        (lambda: X.to("meta"), "meta"),
        (lambda: X.to(torch.complex32), "complex32"),
        (lambda: torch.distributions.Normal(X, 1), "Normal"),
        (lambda: Rows([X[0].to_sparse()] * 4), "sparse"),
    ],
)
def test_a_tensor_that_is_not_plain_is_refused(make, kind):
    assert_refused({"x": X, "odd": make()}, "odd", kind, "exclude=", good={"x": X}, first=True)


def test_a_distributed_tensor_is_refused_without_a_collective():
    from torch.distributed.tensor import DeviceMesh, DTensor, Shard
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
    try:
        sharded = DTensor.from_local(X, DeviceMesh("cpu", [0, 1]), [Shard(0)])
        assert_refused({"odd": sharded}, "odd", "DTensor", "exclude=", good={"x": X}, first=True)
    finally:
        torch.distributed.destroy_process_group()


def test_autocast_changing_a_dtype_is_refused_unless_the_field_is_rounded(store):
    assert_refused({"logits": X.bfloat16()}, "logits", "float32", "bfloat16", good={"logits": X})
    view = store(X, X.bfloat16(), fields={"output": Field(dtype="bfloat16")})
    assert_same_bits(view["output"], torch.cat([X, X]).bfloat16())
