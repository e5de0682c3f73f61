"""`Meter` behaves as torchdrug's does, and keeps its history in a cache."""

import time

import numpy as np
import pytest
import torch

import spillcache
from spillcache.compat import Meter
from tests.support import assert_same_bits, run_python


class Logger:
    def __init__(self):
        self.logged, self.configs = [], []

    def log(self, record, step_id, category):
        self.logged.append((category, step_id, dict(record)))

    def log_config(self, config):
        self.configs.append(config)

    def of(self, category):
        return [(step, record) for kind, step, record in self.logged if kind == category]


class OnDevice(torch.Tensor):
    """A tensor that claims to be on a GPU, and counts the reads that would wait for one."""

    reads = 0
    is_cpu = False

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        if func.__name__ in ("item", "__float__", "__int__", "__bool__", "tolist", "numpy", "cpu", "to"):
            cls.reads += 1
        return super().__torch_function__(func, types, args, kwargs)


def history(source):
    return {name: values[:].tolist() for name, values in source.items() if name != "_meter"}


def test_batches_and_epoch_means_are_logged_at_their_steps():
    logger = Logger()
    meter = Meter(log_interval=3, logger=logger)
    losses = torch.rand(2, 4, generator=torch.Generator().manual_seed(0), requires_grad=True)
    epochs = []
    for epoch in meter(2):
        epochs.append(epoch)
        for loss in losses[epoch]:
            meter.update({"loss": loss, "epoch": epoch})

    values = losses.flatten().tolist()
    assert epochs == [0, 1]
    assert (meter.epoch2batch, meter.epoch_id, meter.batch_id) == ([0, 4, 8], 2, 8)
    assert history(meter.records) == {"loss": values, "epoch": [0] * 4 + [1] * 4}
    assert logger.of("train/batch") == [(i, {"loss": values[i], "epoch": i // 4}) for i in (0, 3, 6)]
    assert logger.of("train/epoch") == [
        (1, {"loss": pytest.approx(np.mean(values[:4]), rel=1e-12), "epoch": 0}),
        (2, {"loss": pytest.approx(np.mean(values[4:]), rel=1e-12), "epoch": 1}),
    ]
    assert list(meter(2)) == [2, 3]


def test_log_and_log_config_pass_through():
    logger = Logger()
    meter = Meter(logger=logger)
    for _ in meter(1):
        for _ in range(5):
            meter.update({"loss": 1})
    for category in "train/batch", "valid/epoch", "test/epoch":
        meter.log({"auc": 0.5}, category)
    meter.log_config({"lr": 0.1})
    steps = [(category, step) for category, step, record in logger.logged if "auc" in record]
    assert steps == [("train/batch", 5), ("valid/epoch", 1), ("test/epoch", 1)]
    assert logger.configs == [{"lr": 0.1}]


def test_a_silent_meter_only_records(caplog):
    logger = Logger()
    meter = Meter(silent=True, logger=logger)
    for _ in meter(1):
        meter.update({"loss": 1.5})
    meter.log({"auc": 0.5}, "valid/epoch")
    meter.log_config({"lr": 0.1})
    assert logger.logged == logger.configs == caplog.records == []
    assert history(meter.records) == {"loss": [1.5]}


def test_progress_goes_through_logging(caplog):
    meter = Meter()
    meter.log_config({"lr": 0.1})
    for _ in meter(1):
        meter.update({"loss": torch.tensor([0.25])})
    for text in "'lr': 0.1", "train/batch 0 | loss: 0.25", "duration:", "batch / sec", "ETA: 0:00:00":
        assert text in caplog.text
    assert "train/epoch 1 | loss: 0.25" in caplog.text

    caplog.clear()
    meter.step()
    assert "duration:" in caplog.text
    assert "ETA" not in caplog.text


def test_peak_gpu_memory_is_reported_and_reset(caplog, monkeypatch):
    peak = [3 * 2**20]
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "max_memory_allocated", lambda: sum(peak))
    monkeypatch.setattr(torch.cuda, "reset_peak_memory_stats", peak.clear)
    list(Meter()(2))
    assert [line for line in caplog.messages if "GPU" in line] == [
        "max GPU memory: 3.0 MiB",
        "max GPU memory: 0.0 MiB",
    ]


def test_a_device_is_read_only_when_logging():
    meter = Meter(log_interval=4, logger=Logger())
    loss = torch.zeros(()).as_subclass(OnDevice)
    waited = []
    for step in range(10):
        reads = OnDevice.reads
        meter.update({"loss": loss.fill_(step)})  # One buffer, refilled.
        if OnDevice.reads > reads:
            waited.append(step)
    assert waited == [0, 4, 8]
    assert history(meter.records) == {"loss": list(range(10))}


def test_held_values_are_stored_even_if_nothing_is_ever_logged(path):
    meter = Meter(silent=True, path=path)
    loss, reads = torch.ones(()).as_subclass(OnDevice), OnDevice.reads
    for _ in range(1000):
        meter.update(dict.fromkeys("abcdefghijkl", loss))
    assert OnDevice.reads - reads >= 12_000 - 10_000
    meter.close()


def test_names_and_types_may_change(path):
    logger = Logger()
    meter = Meter(log_interval=1, logger=logger, path=path)
    epochs = [
        [{"a": 0, "mae [x/y]": True}, {"a": np.float32(0.5)}],
        [{"b": torch.tensor(3, dtype=torch.bfloat16)}, {}, {"a": np.array([2.5]), "b": 5}],
    ]
    for epoch in meter(2):
        for record in epochs[epoch]:
            meter.update(record)
    assert history(meter.records) == {"a": [0, 0.5, 2.5], "mae [x/y]": [1], "b": [3, 5]}
    assert logger.of("train/epoch") == [(1, {"a": 0.25, "mae [x/y]": 1}), (2, {"a": 2.5, "b": 4})]
    meter.close()

    resumed = Meter(silent=True, path=path, mode="a")
    resumed.update({"b": 6, "c": 7})
    resumed.close()
    stored = spillcache.open(path)
    assert stored["a"].mean() == 1
    assert [stored[name].joined[:].tolist() for name in "bc"] == [[3, 5, 6], [7]]


def test_each_epoch_is_committed_and_close_stores_the_rest(path):
    meter = Meter(silent=True, path=path)
    for _ in meter(1):
        meter.update({"loss": 1})
    meter.update({"loss": 2})
    assert history(spillcache.open(path, partial=True)) == {"loss": [1]}
    meter.close()
    meter.close()
    assert history(spillcache.open(path)) == history(meter.records) == {"loss": [1, 2]}
    with pytest.raises(ValueError, match="closed"):
        meter.update({"loss": 3})


@pytest.mark.parametrize("crashed_before", [False, True])
def test_only_close_finishes_a_history(path, crashed_before):
    if crashed_before:
        meter = Meter(silent=True, path=path)
        meter.update({"loss": 0})
        meter.step()
        del meter
    meter = Meter(log_interval=1, logger=Logger(), path=path, mode="a")
    meter.update({"loss": 1})
    with pytest.raises(spillcache.IncompleteCacheError):
        spillcache.open(path)
    meter.close()
    assert history(spillcache.open(path)) == {"loss": [0, 1] if crashed_before else [1]}


def test_a_dropped_meter_keeps_the_values_that_it_held(path):
    meter = Meter(silent=True, path=path)
    for step in range(5):
        meter.update({"loss": torch.tensor(float(step)).as_subclass(OnDevice)})
    del meter
    stored = spillcache.open(path, partial=True)
    assert (stored.complete, history(stored)) == (False, {"loss": list(range(5))})


def test_an_exit_without_close_keeps_the_values_that_were_held(path):
    program = """
        import sys
        from spillcache.compat import Meter

        meter = Meter(silent=True, path=sys.argv[1])
        for epoch in meter(2):
            for step in range(150):
                meter.update({"loss": step})
            sys.exit()
    """
    run_python(program, path)
    stored = spillcache.open(path, partial=True)
    assert (stored.complete, history(stored)) == (False, {"loss": list(range(150))})


def test_a_silent_meter_checkpoints_what_needs_no_wait(path):
    meter = Meter(log_interval=2, silent=True, path=path, checkpoint_s=0)
    while not spillcache.open(path, partial=True).num_samples:
        assert meter.batch_id < 1000
        meter.update({"loss": 1})
        time.sleep(0.01)

    reads = OnDevice.reads
    for _ in range(10):
        meter.update({"loss": torch.ones(()).as_subclass(OnDevice)})
    assert OnDevice.reads == reads
    meter.close()


@pytest.mark.parametrize("patterns", [["loss", "late"], ["l*"], ["*"]])
def test_names_with_options_may_still_come_and_go(path, patterns):
    fields = dict.fromkeys(patterns, spillcache.Field(dtype="float32"))
    for records in [{"loss": 1}, {}, {"late": 2}], [{"late": 3}, {"loss": 4}]:
        meter = Meter(log_interval=1, logger=Logger(), path=path, mode="a", fields=fields)
        for record in records:
            meter.update(record)
        meter.close()
    assert_same_bits(spillcache.open(path)["loss"], np.float32([1, 4]))
    assert_same_bits(meter.records["late"], np.float32([2, 3]))


def test_a_relative_path_is_of_the_folder_that_the_meter_was_made_in(tmp_path, monkeypatch):
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path)
    meter = Meter(silent=True, path="history")
    monkeypatch.chdir("elsewhere")
    meter.update({"loss": 1})
    meter.close()
    assert history(spillcache.open(tmp_path / "history")) == {"loss": [1]}


def test_mode_a_goes_on_from_a_stored_history(path):
    logger = Logger()
    for _ in range(2):
        meter = Meter(log_interval=4, logger=logger, path=path, mode="a")
        for epoch in meter(2):
            for _ in range(3):
                meter.update({"loss": epoch})
        meter.close()
    assert meter.epoch2batch == [0, 3, 6, 9, 12]
    assert [step for step, _ in logger.of("train/batch")] == [0, 4, 8]
    assert logger.of("train/epoch") == [(epoch + 1, {"loss": epoch}) for epoch in range(4)]
    assert history(spillcache.open(path)) == {"loss": np.repeat(range(4), 3).tolist()}


@pytest.mark.parametrize(
    ("record", "error", "message"),
    [
        ({"logits": torch.ones(2)}, ValueError, r"'logits'.*\(2,\)"),
        ({"note": "1.5"}, TypeError, "'note'.*str"),
        ({"_meter": 1}, ValueError, "another name"),
    ],
)
def test_a_refused_record_changes_nothing(record, error, message):
    meter = Meter(silent=True)
    with pytest.raises(error, match=message):
        meter.update({"loss": 1, **record})
    meter.update({"loss": 2})
    assert (meter.batch_id, history(meter.records)) == (1, {"loss": [2]})


def test_bad_arguments():
    with pytest.raises(ValueError, match="log_interval"):
        Meter(log_interval=0)
    with pytest.raises(ValueError, match="'valid'"):
        Meter().log({}, "valid")
