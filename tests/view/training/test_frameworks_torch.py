"""The loader inside DDP, Lightning, Accelerate and the Trainer, on two ranks over gloo."""

import itertools
import json

import numpy as np
import pytest
import torch
from accelerate.data_loader import prepare_data_loader
from torch.utils.data import DataLoader

from tests.integrations.ranks import run_on_two_ranks
from tests.lazy.caches import in_ram, store
from tests.view.training import frameworks_torch
from tests.view.training.frameworks_torch import EPOCHS, RUNS, STEPS

pytestmark = pytest.mark.filterwarnings("ignore:'set_vital' is deprecated")


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("frameworks")
    store(folder / "cache", {"id": np.arange(24), "input_ids": [np.full(i % 3 + 1, i) for i in range(24)]})
    run_on_two_ranks(frameworks_torch.__name__, folder)
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]


def samples(*runs):
    return sorted(itertools.chain.from_iterable(itertools.chain(*runs)))


@pytest.mark.parametrize("name", RUNS)
def test_each_epoch_has_every_sample_once_in_a_new_order(ranks, name):
    first, second = (rank[name]["0"]["seen"] for rank in ranks)
    assert len(first) == len(second) == EPOCHS * STEPS
    epochs = [slice(at, at + STEPS) for at in range(0, EPOCHS * STEPS, STEPS)]
    for steps in epochs:
        assert samples(first[steps], second[steps]) == list(range(RUNS[name][1]))
    assert len({str(first[steps]) for steps in epochs}) == EPOCHS
    assert len({str(samples(first[steps])) for steps in epochs}) == (
        1 if "without set_epoch" in name else EPOCHS
    )


@pytest.mark.parametrize("name", RUNS)
def test_a_resumed_run_goes_on_exactly_as_an_unbroken_one(ranks, name):
    for rank, stop in itertools.product(ranks, RUNS[name][2]):
        whole = rank[name]["0"]
        assert rank[name][str(stop)] == whole | {"seen": whole["seen"][stop:]}, f"from step {stop}"


def test_the_group_may_begin_after_the_loader_and_spawned_workers_know_it(ranks):
    assert samples(ranks[0]["early"], ranks[1]["early"]) == list(range(24))
    assert ranks[0]["spawned"] == ranks[0]["early"]


@pytest.mark.parametrize(
    ("name", "ways"),
    [
        ("no rank", ["rank='auto'", "world_size=1"]),
        ("no rank, before the group", ["rank='auto'", "world_size=1"]),
        ("only world_size", ["rank='auto'"]),
        ("a share that is prepared", ["world_size=1", "leave the loader out of prepare"]),
        ("stateful", ["use_stateful_dataloader", "register_for_checkpointing"]),
        ("skipping twice", ["Leave out skip_first_batches"]),
        ("the Trainer's data set", ["view.samples", "DataLoaderShard"]),
        ("the Trainer's DataLoader", ["DataLoaderShard"]),
        ("the Trainer resumes a bare loader", ["DataLoaderShard"]),
    ],
)
def test_what_would_lose_or_repeat_samples_is_refused_with_the_way_that_works(ranks, name, ways):
    assert all(way in rank["refused"][name] for rank in ranks for way in ways)


@pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:.*use of fork")
@pytest.mark.parametrize("way", ["the loader's state", "stateful", "workers", "set_epoch"])
def test_in_one_process_a_prepared_loader_resumes_from_any_step(way):
    view = in_ram({"id": np.arange(10)})

    def run(state, epochs):
        loader = view.loader(4, shuffle=True)
        if state and way == "set_epoch":
            loader.set_epoch(state["epoch"])
        elif state and way != "stateful":
            loader.load_state_dict(state)
        batches = prepare_data_loader(
            DataLoader(loader, None, num_workers=way == "workers"),
            torch.device("cpu"),
            put_on_device=True,
            use_stateful_dataloader=way == "stateful",
        )
        if state and way == "stateful":
            batches.load_state_dict(state)
        for _ in range(epochs):
            for taken, batch in enumerate(batches, 1):
                saver = batches if way == "stateful" else loader
                yield batch["id"].tolist(), saver.state_dict(*[taken] * (way == "workers"))

    whole, states = zip(*run(None, 3), strict=True)
    for stop in (3, 6) if way == "set_epoch" else range(1, 7):
        assert [ids for ids, _ in run(states[stop - 1], 3 - stop // 3)] == list(whole[stop:])
