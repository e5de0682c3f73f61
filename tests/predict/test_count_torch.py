"""Without an index, a run resumes only if the loader is seen to give the stored samples again."""

import datetime
import itertools
import json
import random
import time
import uuid
from pathlib import Path
from types import SimpleNamespace

import google_crc32c
import numpy as np
import pandas
import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from tensordict import TensorDict
from torch.utils.data import DataLoader, IterableDataset, Sampler, get_worker_info
from torchdata.stateful_dataloader import StatefulDataLoader

import spillcache
from tests.support import assert_same_bits

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*use of fork", "ignore:This DataLoader will create", "ignore:'set_vital' is deprecated"
)

IDS = torch.arange(24)
SWAPPED = torch.cat([IDS[:5], IDS[19:20], IDS[6:19], IDS[5:6], IDS[20:]])  # the first batch is the same
WITHIN_CLASSES = IDS.reshape(4, 6).flip(1).flatten()


def predict(loader, path, step=lambda _, batch: batch["x"].floor().long(), **options):
    options = {"mode": "a", "fingerprint": "f", "progress": False, **options}
    return spillcache.predict(None, loader, path, step=step, **options)


def batches(beside, ids=IDS, size=4, augmented=True):
    for x in ids.split(size):
        yield {"x": x + torch.rand(len(x)) * 0.9 * augmented, "beside": beside(x)}


def forget_checksums(path):
    """Make the record what the first release wrote."""
    (file,) = path.glob("**/state/commit-*")
    commit = json.loads(file.read_bytes())["commit"]
    del commit["provenance"]["_seen"]
    text = json.dumps(commit).encode()
    file.write_bytes(b'{"crc32c":"%08x","commit":%s}\n' % (google_crc32c.value(text), text))


def assert_refused(loader, path, match, **options):
    before = spillcache.open(path, partial=True)["output"][:]
    with pytest.raises(spillcache.StaleCacheError, match=rf"{match}.*Nothing was stored.*mode='w'"):
        predict(loader, path, **options)
    after = spillcache.open(path, partial=True)
    assert not after.complete
    assert_same_bits(after["output"], before)


class Slotted:
    __slots__ = ("ids",)

    def __init__(self, ids):
        self.ids = ids


TELLING = {
    "ids": lambda x: x,
    "labels": lambda x: x % 3,
    "bfloat16": lambda x: x.bfloat16(),
    "strings": lambda x: [f"image {i}" for i in x.tolist()],
    "paths": lambda x: [Path(f"{i}.png") for i in x.tolist()],
    "objects": lambda x: SimpleNamespace(graph=SimpleNamespace(y=x.numpy())),
    "detections": lambda x: [{"boxes": torch.rand(i % 3, 4), "id": torch.tensor(i)} for i in x.tolist()],
    "sparse": lambda x: torch.eye(24)[x].to_sparse(),
    "slots": lambda x: Slotted(x),
    "UUIDs": lambda x: [uuid.UUID(int=i) for i in x.tolist()],
    "dates": lambda x: [datetime.date(2020, 1, 1 + i) for i in x.tolist()],
}


@pytest.mark.parametrize("name", TELLING)
def test_augmented_samples_resume_beside_a_value_that_tells_them_apart(path, name):
    def loader(ids):
        return list(batches(TELLING[name], ids))

    predict(loader(IDS), path, max_batches=2)
    assert_refused(loader(SWAPPED), path, "", check=False)
    predict(loader(IDS), path, max_batches=2, check=False)
    assert_same_bits(predict(loader(IDS), path)["output"], IDS)


SAYING_NOTHING = {
    "a mask of ones": lambda x: torch.ones(len(x), 5),
    "positions": lambda x: torch.arange(5).expand(len(x), 5),
    "places in the batch": lambda x: torch.arange(len(x)),
    "an input that all share": lambda x: torch.tensor([1.0, 2.0, 2.0]),
    "one class so far": lambda x: x // 12,
    "a name": lambda x: "validation",
    "an object that shows nothing": lambda x: object(),
}


@pytest.mark.parametrize("name", SAYING_NOTHING)
def test_a_constant_proves_nothing(path, name):
    predict(list(batches(SAYING_NOTHING[name])), path, max_batches=2)
    assert_refused(list(batches(SAYING_NOTHING[name])), path, "no input or output shows", check=False)


class Unreadable:
    def __array__(self, *args, **kwargs):
        raise TypeError("it is on another device")


def test_no_value_of_a_batch_stops_a_run(path):
    loop = SimpleNamespace()
    loop.itself = loop
    odd = [
        *(Unreadable(), loop, {1, 2}, b"\xff", "\ud800", 10**30, None, [], iter([]), torch.nn.Linear(2, 2)),
        *(torch.ones(0, 3), torch.ones(2, 0), torch.ones(2, device="meta"), torch.tensor([1j]).conj()),
        *(
            np.ma.array([1, 2]),
            np.zeros(2, "i4,O"),
            np.zeros(2, "M8[s]"),
            np.array([np.ones(2), np.ones(3)], object),
        ),
        *(pandas.DataFrame({"a": [1], "b": ["c"]}), TensorDict(x=IDS, name="a", batch_size=[24])),
        torch.nested.nested_tensor([IDS, IDS[1:]], layout=torch.jagged),
    ]

    def loader():
        return [{"x": x, "odd": dict(enumerate(odd))} for x in IDS.split(4)]

    predict(loader(), path, max_batches=2)
    assert_same_bits(predict(loader(), path)["output"], IDS)


def test_a_count_of_the_batches_proves_nothing(path):
    options = {"step": lambda _, batch: batch[1]["x"]}
    predict(enumerate(batches(torch.ones_like)), path, max_batches=4, **options)
    assert_refused(
        enumerate(batches(torch.ones_like)), path, "no input or output shows", check=False, **options
    )


def test_samples_that_move_behind_the_same_labels_are_noticed(path):
    predict(batches(lambda x: x // 6, augmented=False), path, max_batches=2)
    assert_refused(
        batches(lambda x: x // 6, WITHIN_CLASSES, augmented=False), path, "'x' has its rows in another order"
    )


@pytest.mark.parametrize("augmented", [False, True])
def test_the_checksums_do_not_depend_on_the_batch_size(path, augmented):
    for size in 1, 5, 3:
        predict(batches(TELLING["strings"], IDS, size, augmented), path, max_batches=2)
    assert_refused(batches(TELLING["strings"], SWAPPED, 7, augmented), path, "")
    assert_same_bits(predict(batches(TELLING["strings"], IDS, 7, augmented), path)["output"], IDS)


def test_samples_that_are_all_alike_resume(path):
    alike = torch.zeros(12, dtype=torch.int64)
    predict(batches(torch.ones_like, alike, augmented=False), path, max_batches=2)
    assert_same_bits(predict(batches(torch.ones_like, alike, augmented=False), path)["output"], alike)


def test_a_model_that_changes_its_input_in_place_resumes(path):
    options = {"step": lambda _, x: x.mul_(2)}
    predict((x.clone() for x in IDS.split(4)), path, max_batches=2, **options)
    assert_same_bits(predict((x.clone() for x in IDS.split(4)), path, **options)["output"], IDS * 2)


def test_batches_that_are_read_ahead_are_safe_from_a_loader_that_reuses_its_buffers(path):
    def reusing():
        held = {"x": torch.empty(4), "beside": torch.empty(4)}
        for batch in batches(lambda x: x):
            yield {key: held[key].copy_(batch[key]) for key in held}

    predict(reusing(), path, max_batches=1)
    assert_same_bits(predict(reusing(), path)["output"], IDS)


def test_every_checkpoint_has_the_checksums_of_its_own_batches(path):
    checkpoints = {}

    def loader():
        (file,) = path.glob("**/state/commit-*")
        for number in itertools.count():
            commit = json.loads(file.read_bytes())["commit"]
            if commit["num_batches"]:
                checkpoints[commit["num_batches"]] = commit["provenance"]["_seen"]
            if len(checkpoints) == 2:
                return
            time.sleep(0.002)
            yield torch.tensor([number])

    predict(loader(), path, lambda _, x: x, checkpoint_s=0.001)
    for count, seen in checkpoints.items():
        assert seen["values"][""][:2] == [count, google_crc32c.value(np.arange(count).tobytes())]


def test_a_shuffle_with_the_same_seed_resumes(path):
    def loader(seed):
        return DataLoader(IDS, 4, shuffle=True, generator=torch.Generator().manual_seed(seed))

    options = {"step": lambda _, x: x, "index": None}
    predict(loader(0), path, max_batches=2, **options)
    assert_refused(loader(1), path, "", **options)
    assert_same_bits(predict(loader(0), path, **options)["output"], torch.cat(list(loader(0))))


class TestCachesWithoutChecksums:
    OPTIONS = {"step": lambda _, x: x}  # noqa: RUF012

    @pytest.mark.parametrize("kind", [DataLoader, StatefulDataLoader])
    def test_they_resume_by_count_and_are_checked_from_then_on(self, path, kind):
        options = self.OPTIONS | ({"index": None} if kind is DataLoader else {})
        predict(kind(IDS, 4), path, max_batches=1, **self.OPTIONS, index=None)
        forget_checksums(path)
        predict(kind(IDS, 4), path, max_batches=1, **options)
        assert_refused(kind(SWAPPED, 4), path, "", **options)
        assert_same_bits(predict(kind(IDS, 4), path, **options)["output"], IDS)

    def test_a_loader_that_does_not_replay_is_refused(self, path):
        loader, options = StatefulDataLoader(IDS, 4), {**self.OPTIONS, "index": None}
        predict(loader, path, max_batches=2, **options)
        forget_checksums(path)
        assert_refused(StatefulDataLoader(IDS, 4, shuffle=True), path, "", **options)
        loader.load_state_dict(loader.state_dict())
        assert_refused(iter(loader), path, "", **options)


class Samples:
    def __init__(self, length, augmented):
        self.length, self.augmented = length, augmented

    def __len__(self):
        return self.length

    def __getitem__(self, i):
        return {"x": torch.tensor(i + random.random() * 0.9 * self.augmented), "id": i, "mask": torch.ones(2)}


class Stream(IterableDataset):
    def __init__(self, samples, order):
        self.samples, self.order = samples, order

    def __iter__(self):
        worker = get_worker_info()
        share = self.order[worker.id :: worker.num_workers] if worker else self.order
        return (self.samples[i] for i in share)


class Listed(Sampler):
    def __init__(self, order):
        self.order = order

    def __iter__(self):
        return iter(self.order)

    def __len__(self):
        return len(self.order)


class OwnIter(DataLoader):
    def __iter__(self):
        yield from super().__iter__()


@settings(max_examples=50, phases=[Phase.generate])  # shrinking would start workers for minutes
@given(data=st.data())
def test_any_loader_stopped_anywhere_holds_each_sample_once_or_is_refused(tmp_path_factory, data):
    def choose(*options):
        return data.draw(st.sampled_from(options))

    path = tmp_path_factory.mktemp("run") / "preds.zarr"
    samples = Samples(data.draw(st.integers(2, 20)), augmented=choose(False, True))
    kind, source = choose(DataLoader, StatefulDataLoader, OwnIter), choose("sampler", "shuffle", "stream")
    index, hidden, steady = choose("auto", None, "id"), choose(False, True), choose(True, False)
    order, size, workers = list(range(len(samples))), choose(1, 3, 4), choose(0, 0, 0, 0, 0, 1, 2)
    in_order = choose(True, False)
    view = None
    for stop in [*data.draw(st.lists(st.integers(0, 4), min_size=1, max_size=2)), None]:
        if not steady:
            order, size = data.draw(st.permutations(order)), choose(size, 2, 5)
        given = {"sampler": {"sampler": Listed(order)}, "shuffle": {"shuffle": True}, "stream": {}}[source]
        given |= (
            {"num_workers": workers, "in_order": in_order, "multiprocessing_context": "fork"}
            if workers
            else {}
        )
        loader = kind(Stream(samples, order) if source == "stream" else samples, size, **given)
        try:
            view = predict(
                (batch for batch in loader) if hidden else loader, path, index=index, max_batches=stop
            )
        except spillcache.StaleCacheError:
            replays = steady and source != "shuffle" and (in_order or workers < 2)
            indexed = index == "id" or (index and not hidden and source != "stream")
            assert not replays
            assert not indexed
            was_finished, view = view.complete, spillcache.open(path, partial=True)
            assert view.complete == was_finished
            assert len(set(view["output"][:].tolist())) == view.num_samples
            return
    assert view.complete
    assert sorted(view["output"][:].tolist()) == list(range(len(samples)))
    if view.index is not None:
        assert_same_bits(view["output"], np.arange(len(samples)))


@pytest.mark.parametrize("kind", [range, slice])
def test_batches_that_only_say_which_rows_to_take_resume(path, kind):
    def loader(starts):
        return [kind(start, start + 4) for start in starts]

    def step(_, rows):
        return IDS[rows.start : rows.stop]

    predict(loader(range(0, 24, 4)), path, step, max_batches=2)
    assert_refused(loader(range(20, -1, -4)), path, "", step=step)
    assert_same_bits(predict(loader(range(0, 24, 4)), path, step)["output"], IDS)


@pytest.mark.parametrize("first", [0, 1])
def test_a_counter_is_no_id_for_shuffled_samples(path, first):
    def loader(seed):
        generator = torch.Generator().manual_seed(seed)
        return enumerate(DataLoader(torch.arange(10_000), 1, shuffle=True, generator=generator), first)

    options = {"step": lambda _, batch: batch[1], "index": None, "max_batches": 5}
    predict(loader(0), path, **options)
    assert_refused(loader(1), path, "", **options)
    assert_refused(loader(1), path, "", check=False, **options)
