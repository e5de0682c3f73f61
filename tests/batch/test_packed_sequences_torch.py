"""A `PackedSequence` is ragged rows, though its class is a tuple."""

import pytest
import torch
from torch.nn.utils.rnn import pack_sequence

from spillcache import Field, Rows
from tests.batch.refusal import assert_refused
from tests.support import assert_same_rows

ROWS = [torch.arange(2.0 * length).reshape(length, 2) + length for length in (2, 4, 1, 4, 3)]
PACKED = pack_sequence(ROWS, enforce_sorted=False)


def test_rows_come_in_their_original_order_wherever_it_lies(store):
    for batch, path in [
        (PACKED, "output"),
        ({"a": PACKED}, "a"),
        ((PACKED, 1), "0"),
        (Rows(PACKED), "output"),
    ]:
        assert_same_rows(store(batch, batch)[path][:], 2 * ROWS)
    assert_same_rows(store({"layers": [PACKED, PACKED], "id": torch.arange(5)})["layers/1"][:], ROWS)
    in_order = sorted(ROWS, key=len, reverse=True)
    assert_same_rows(store(pack_sequence(in_order))["output"][:], in_order)


def test_an_lstms_output_takes_options(store):
    output = torch.nn.LSTM(2, 3)(PACKED)
    view = store(output, fields={"*": Field(batch_dim=1), "0": Field(batch_dim=1, topk=1)})
    assert view["0/values"].shapes.tolist() == [[len(row), 1] for row in ROWS]
    last = torch.stack([row[-1] for row in view["0/values"].torch()])
    assert torch.equal(last, output[1][0][0].amax(1, keepdim=True))


@pytest.mark.parametrize("bad", [Rows([PACKED, PACKED]), Rows(PACKED, lengths=[14])])
def test_it_is_not_cut_as_a_tuple_would_be(bad):
    assert_refused({"odd": bad}, "PackedSequence", good={"x": ROWS[0]}, first=True)
