"""TensorDicts, nested tensors, and empty tensors that have no shape."""

import numpy as np
import pytest
import torch
from tensordict import TensorDict, lazy_stack, tensorclass

import spillcache
from spillcache import Field, LazyArray, Rows, SpillCache
from tests.batch.refusal import assert_refused
from tests.support import assert_same_bits, assert_same_rows, assert_same_tree

X = torch.arange(24.0).reshape(2, 3, 4)
ROWS = [X[0, :1], X[1]]
NOTHING = torch.Tensor([])


@tensorclass
class Step:
    x: torch.Tensor
    name: str
    reward: torch.Tensor = None


class TestTensorDict:
    def test_it_is_a_mapping(self, store):
        batch = {"observation": X, "next": {"reward": X[:, 0]}}
        assert_same_tree(store(TensorDict(batch, batch_size=[2])), batch)

    def test_what_is_no_tensor_has_a_row_for_each_sample(self, store):
        batch = TensorDict(y=X, name=["a", "b"], split="val", inner={"tag": ["c", "d"]}, batch_size=[2])
        expected = {"y": X, "name": ["a", "b"], "split": ["val", "val"], "inner": {"tag": ["c", "d"]}}
        assert_same_tree(store(batch), expected)
        assert_same_tree(store(Rows(batch.unbind(0))).samples, list(store(batch).samples))

    def test_predict_keeps_all_of_it_beside_what_it_keeps_of_the_batch(self):
        def model(x):
            return lazy_stack([TensorDict(x=row, name="n") for row in ROWS])

        view = spillcache.predict(model, [(X,)], keep={"input": 0}, progress=False)
        assert_same_tree(view, {"x": ROWS, "name": ["n", "n"], "input": X})

    def test_a_lazy_stack_is_ragged_where_its_members_differ(self, store):
        members = [{"x": row, "y": row[0], "name": f"n{len(row)}", "in": {"x": -row}} for row in ROWS]
        view = store(lazy_stack([TensorDict(member) for member in members]))
        assert_same_tree(view.samples, members)
        assert isinstance(view["y"], LazyArray)

    def test_a_key_that_only_some_members_have_is_not_passed_over(self, store):
        batch = lazy_stack([TensorDict(x=X[0]), TensorDict(x=X[1], rare=X[1])])
        assert_refused(batch, "'rare'", "optional", good={"x": X}, first=True)
        assert_same_rows(store(batch, fields={"rare": Field(optional=True)})["rare"], [None, X[1]])

    def test_members_that_differ_along_another_axis_are_refused(self):
        batch = lazy_stack([TensorDict(x=torch.ones(2, n), batch_size=[2]) for n in (1, 3)], dim=1)
        assert_refused(batch, "axis 1", "'x'", good={"x": X}, first=True)

    def test_tensorclasses_stacked_lazily_or_not(self, store):
        batch = lazy_stack([Step(x=row, name=f"n{len(row)}") for row in ROWS])
        assert_same_tree(store(batch), {"x": ROWS, "name": ["n1", "n3"]})
        assert_same_tree(
            store(Step(x=X, name="n", batch_size=[2])).batches[0],
            {"x": X, "name": ["n", "n"], "reward": None},
        )


def test_a_tensor_subclass_may_carry_settings_but_no_other_data(store):
    class Boxes(torch.Tensor):
        pass

    boxes = X.as_subclass(Boxes)
    boxes.format = "xyxy"
    assert_same_bits(store(boxes)["output"], X)
    boxes.scores = X[..., 0] + 1
    assert_refused(boxes, "Boxes", ".scores", good=X)


@pytest.mark.filterwarnings("ignore:.*nested tensors")
@pytest.mark.parametrize("layout", [torch.strided, torch.jagged], ids=str)
def test_a_nested_tensor_is_ragged_rows_wherever_it_stands(store, layout):
    nested = torch.nested.nested_tensor(ROWS, layout=layout, requires_grad=True)
    view = store({"y": [0, 1], "bare": nested, "rows": Rows(nested), "layers": [nested] * 3})
    assert_same_tree(view, {"y": np.arange(2), "bare": ROWS, "rows": ROWS, "layers": (ROWS,) * 3})
    assert_same_rows(store(X, X, X, nested)["output"], [*X, *X, *X, *ROWS])
    top = store(nested, fields={"output": Field(topk=2)})["output/values"]
    assert_same_rows(top, [row.topk(2).values for row in ROWS])


class TestShapeless:
    FOUND = {"boxes": X[0], "labels": torch.arange(3)}  # noqa: RUF012
    EMPTY = {"boxes": NOTHING, "labels": NOTHING}  # noqa: RUF012

    @pytest.mark.parametrize("batches", ["F E", "FE", "EF", "E F", "EE EF E", "E E F"])
    def test_images_with_no_detections_join_as_in_torch_cat(self, path, batches):
        for letters in batches.split():  # what is settled must also survive reopening
            with SpillCache(path, mode="a") as cache:
                cache.append(Rows([self.FOUND if letter == "F" else self.EMPTY for letter in letters]))
        view = cache.view()
        for key, found in self.FOUND.items():
            assert list(map(len, view[key])) == [3 * (letter == "F") for letter in batches.replace(" ", "")]
            assert_same_bits(view[key].joined, found)

    def test_an_empty_row_takes_the_axes_of_the_one_before(self, store):
        assert_same_rows(store(Rows([X[0]]), Rows([NOTHING]))["output"], [X[0], X[0, :0]])

    def test_its_dtype_stands_while_there_is_no_other(self, store):
        assert_same_rows(store(Rows([NOTHING.long()]))["output"], [NOTHING.long()])
        assert_same_rows(store(Rows([NOTHING]), [[1, 2]])["output"], [NOTHING.long(), np.array([1, 2])])

    @pytest.mark.parametrize("x", [X, torch.arange(3), [1, 2]], ids=["axes", "dtype", "list"])
    @pytest.mark.parametrize("field", [Field(), Field(per_sample=False)], ids=["samples", "own rows"])
    def test_a_whole_batch_of_nothing(self, store, x, field):
        view = store(NOTHING, np.array([]), x, NOTHING, x, fields={"output": field})
        assert_same_bits(view["output"], np.concatenate([x, x]))
        assert view.num_batches == 5

    def test_beside_one_sample_it_is_that_samples_row(self, store):
        batches = [
            {"boxes": Rows(ROWS), "y": [0, 1]},
            {"boxes": NOTHING, "y": [2]},
            {"boxes": NOTHING, "y": []},
        ]
        assert_same_rows(store(*batches)["boxes"], [*ROWS, X[0, :0]])

    def test_cut_by_lengths(self, store):
        view = store(Rows(NOTHING, lengths=[0, 0]), Rows(X[0], lengths=[3]), Rows(NOTHING, lengths=2))
        assert list(map(len, view["output"])) == [0, 0, 3]
        assert_same_bits(view["output"].joined, X[0])
        assert_refused(Rows(NOTHING, lengths=[1]), "sum of 1", good=Rows(X[0], lengths=[3]))

    def test_with_options(self, store):
        assert_same_bits(store(NOTHING, [7], fields={"output": Field(dtype="int8")})["output"], np.int64([7]))
        view = store(Rows([NOTHING]), Rows([NOTHING, X[0]]), fields={"output": Field(topk=2)})
        assert_same_bits(view["output/values"].joined, X[0].topk(2).values)
        view = store(Rows([NOTHING]), Rows([torch.arange(3)]), fields={"output": Field(dtype="int8")})
        assert_same_bits(view["output"].joined, np.int64([0, 1, 2]))

    def test_an_empty_tensor_that_has_a_shape_still_fixes_it(self):
        assert_refused(Rows([X]), "axes", good=Rows([X[0, :0]]))
        assert_refused(Rows([X[0, :0].long()]), "int64", good=Rows([X[0]]))
