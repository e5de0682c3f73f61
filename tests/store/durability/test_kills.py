"""Real signals stop real processes at random moments."""

import random
import signal
import time

import pytest

import spillcache
from spillcache import IncompleteCacheError
from tests.store.durability import SOAK, writer

WITH = """
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    with writer.resume(path) as cache:
        writer.run_until_stopped(cache, 40)
"""
UNCLOSED = "writer.run_until_stopped(writer.resume(path), 40)"


def stop_at_random(code, path, number, rng):
    """The last count that the process reported of each kind, and how it ended."""
    with writer.started(code, path) as process:
        lines = [process.stdout.readline() for _ in range(rng.randint(1, 35))]
        assert all(lines), process.stderr.read()
        time.sleep(rng.uniform(0, 0.01))
        process.send_signal(number)
        process.wait(60)
        counts = {word: int(count) for word, count in map(str.split, lines + process.stdout.readlines())}
        return counts, process.returncode, process.stderr.read()


def finish(path, count):
    with writer.resume(path) as cache:
        writer.fill(cache, count)
    writer.assert_unbroken(spillcache.open(path), count)
    assert spillcache.verify(path) == []
    assert not list(path.rglob("work-*"))


@pytest.mark.parametrize(
    ("number", "code", "kills"),
    [
        (signal.SIGKILL, WITH, 6),
        (signal.SIGINT, WITH, 3),
        (signal.SIGINT, UNCLOSED, 2),
        (signal.SIGTERM, WITH, 2),
    ],
    ids=["SIGKILL", "SIGINT", "SIGINT without with", "SIGTERM"],
)
def test_resuming_after_signals_equals_an_unbroken_run(tmp_path, number, code, kills):
    rng, runs = random.Random(number), 12 if SOAK else 1
    for run in range(runs):
        path = tmp_path / str(run)
        for _ in range(kills):
            counts, status, errors = stop_at_random(code, path, number, rng)
            assert status == (128 + number if number == signal.SIGTERM else -number), errors
            assert errors.count("Traceback") == (number == signal.SIGINT), errors
            view = spillcache.open(path, partial=True)
            appended = counts.get("appended", counts["flushed"])
            assert (counts["flushed"] if number == signal.SIGKILL else appended) <= view.num_batches
            assert view.num_batches <= appended + 1
            assert not view.complete
            writer.assert_unbroken(view, view.num_batches)
        finish(path, view.num_batches + 3)
        spillcache.remove(path)
    print(f"\nkills ({number.name}): {runs * kills}")


def test_a_kill_in_the_middle_of_a_spill(path):
    code = """
        write = os.write

        def write_half_and_die(fd, data):
            if list(pathlib.Path(path).glob("x/c.2.*")) and len(data) > 1000:
                write(fd, data[: len(data) // 2 // 4096 * 4096 or 500])
                os.kill(os.getpid(), signal.SIGKILL)
            return write(fd, data)

        import pathlib
        cache = writer.resume(path, checkpoint_s=None)
        writer.fill(cache, 3)
        cache.flush()
        os.write = write_half_and_die
        writer.fill(cache, 100)
    """
    with writer.started(code, path) as process:
        assert process.wait(60) == -signal.SIGKILL, process.stderr.read()
    assert list(path.rglob("work-*"))
    with pytest.raises(IncompleteCacheError, match=str(3 * writer.SIZE)):
        spillcache.open(path)
    writer.assert_unbroken(spillcache.open(path, partial=True), 3)
    finish(path, 30)


@pytest.mark.parametrize("field", ["None", "spillcache.Field(dtype='bfloat16')"], ids=["plain", "cast"])
def test_an_open_writer_imports_nothing(path, field):
    """Ctrl-C in the middle of an import can leave a module half made, or the import lock held."""
    code = f"""
        fields = {{"score": field}} if (field := {field}) else None
        with writer.resume(path, fields=fields) as cache:
            before = set(sys.modules)
            for number in range(40):
                cache.append(writer.batch(number) | {{"score": writer.batch(number)["x"] / 2}})
            cache.flush()
            assert cache.stats().spilled
        assert set(sys.modules) == before, set(sys.modules) - before
    """
    with writer.started(code, path) as process:
        assert process.wait(60) == 0, process.stderr.read()


def test_a_writer_goes_on_after_ctrl_c_as_in_a_notebook(path):
    """A timer's signal lands anywhere in `append` and `flush`, far more often than a process can start."""
    code = """
        import random
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        rng, interrupts = random.Random(0), 0
        while interrupts < int(sys.argv[2]):
            with writer.resume(path) as cache:
                while cache.num_batches < 40:
                    batch, flush = writer.batch(cache.num_batches), rng.random() < 0.1
                    try:
                        if interrupts < int(sys.argv[2]):
                            signal.setitimer(signal.ITIMER_REAL, 10 ** rng.uniform(-5, -2.5))
                        cache.append(batch)
                        if flush:
                            cache.flush()
                        signal.setitimer(signal.ITIMER_REAL, 0)
                    except KeyboardInterrupt:
                        interrupts += 1
                writer.assert_unbroken(cache.view(), 40)
                assert cache.stats().peak_ram_gb <= writer.OPTIONS["budget_gb"]
            writer.assert_unbroken(spillcache.open(path), 40)
            spillcache.remove(path)
        print(interrupts)
    """
    with writer.started(code, path, 10_000 if SOAK else 150) as process:
        interrupts, errors = process.communicate(timeout=240)
        assert process.returncode == 0, errors
    print(f"\ninterrupts survived: {int(interrupts)}")
