"""The `spillcache` command, run as a user runs it: in a process of its own."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig

import numpy as np
import pyarrow.parquet as pq
import pytest

import spillcache
from tests.store.anywhere.s3 import Server
from tests.support import assert_same_bits, files_in

OK, DAMAGED, MISTAKE, UNFINISHED, DIFFERENT = 0, 1, 2, 3, 4
COMMAND = [sys.executable, "-W", "error", "-m", "spillcache"]
LOGITS = np.repeat(np.arange(6, dtype=np.float32), 5000).reshape(6, 5000)


def run(*args, status=OK, cwd=None):
    """What the command prints into a pipe. A result comes with nothing on stderr, not even a progress bar."""
    done = subprocess.run([*COMMAND, *map(str, args)], capture_output=True, text=True, cwd=cwd, timeout=60)
    assert (done.returncode, done.stderr) == (status, "")
    return done.stdout


def refusal(*args, status=MISTAKE):
    """The one line with which the command refuses."""
    done = subprocess.run([*COMMAND, *map(str, args)], capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stdout) == (status, "")
    (line,) = done.stderr.splitlines()
    assert line.startswith("spillcache: ")
    return line


def write(path, index, **options):
    with spillcache.SpillCache(path, attrs={"model": "tiny"}, fingerprint="test set", **options) as cache:
        tokens = spillcache.Rows([np.arange(at) for at in index])
        cache.append({"logits": LOGITS[index], "text": {"tokens": tokens}, "loss": 0.5}, index=index)
    return path


def first_shard(path):
    return min(file for file in files_in(path / "logits") if file.name != "zarr.json")


@pytest.fixture
def finished(path):
    return write(path, [5, 0, 4, 1, 3, 2])


@pytest.fixture
def unfinished(path):
    return write(path, [0, 2, 4], world_size=2, num_samples=6)


@pytest.fixture
def damaged(finished):
    shard = first_shard(finished)
    data = bytearray(shard.read_bytes())
    data[20] ^= 1
    shard.write_bytes(data)
    return finished


def test_the_installed_script_gives_the_version_and_says_whether_the_kernel_is_in_use():
    script = shutil.which("spillcache", path=sysconfig.get_path("scripts"))
    off = os.environ | {"SPILLCACHE_NO_KERNEL": "1"}
    printed = subprocess.check_output([script, "--version"], text=True, env=off)
    assert printed == f"{spillcache.__version__} (numcodecs; no kernel, as SPILLCACHE_NO_KERNEL is set)\n"


@pytest.mark.parametrize(
    ("args", "words"),
    [
        ([], ["info", "verify", "merge"]),
        (["info"], ["path", "--json", "--storage-option"]),
        (["merge"], ["source", "dest", "--json", "--budget-gb", "--compression"]),
    ],
)
def test_help_names_the_arguments_and_the_exit_codes(args, words):
    shown = run(*args, "--help")
    assert [word for word in [*words, "1  the cache is damaged"] if word not in shown] == []


@pytest.mark.parametrize(
    ("args", "complaint"), [([], "required: command"), (["info", "x", "-o", "region"], "KEY=VALUE")]
)
def test_wrong_arguments_give_the_usage(args, complaint):
    done = subprocess.run([*COMMAND, *args], capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stdout) == (MISTAKE, "")
    assert done.stderr.startswith("usage: spillcache")
    assert complaint in done.stderr.splitlines()[-1]


def test_info_shows_what_the_view_does(finished):
    assert run("info", finished.name, cwd=finished.parent) == f"{spillcache.open(finished)!r}\n"


def test_info_lists_every_field_however_many(path):
    names = [f"layer{number}" for number in range(70)]
    with spillcache.SpillCache(path, budget_gb=0.016) as cache:
        cache.append({name: np.ones(0) for name in names})
    assert [line.split()[0] for line in run("info", path).splitlines()[2:]] == names


def test_info_as_json(finished):
    facts = json.loads(run("info", "--json", finished))
    disk_nbytes = {name: field.pop("disk_nbytes") for name, field in facts["fields"].items()}
    assert disk_nbytes["logits"] == first_shard(finished).stat().st_size
    required = {"per": "sample", "optional": False}
    assert facts == {
        "path": str(finished),
        "complete": True,
        "unfinished": None,
        "num_samples": 6,
        "num_batches": 1,
        "indexed": True,
        "ranks": [0],
        "fingerprint": "test set",
        "attrs": {"model": "tiny"},
        "fields": {
            "logits": {"dtype": "float32", "shape": [6, 5000], "nbytes": 120_000, **required},
            "text/tokens": {"dtype": "int64", "shape": [6, None], "nbytes": 120, **required},
            "loss": {"dtype": "float64", "shape": [1], "nbytes": 8, **required, "per": "batch"},
        },
    }


def test_info_describes_an_unfinished_cache_and_says_what_is_missing(unfinished):
    facts = json.loads(run("info", "--json", unfinished, status=UNFINISHED))
    assert (facts["complete"], facts["num_samples"]) == (False, 3)
    assert "rank 1" in facts["unfinished"]
    assert "1, 3, 5" in facts["unfinished"]


def test_info_watches_a_running_writer(path):
    with spillcache.SpillCache(path) as cache:
        cache.append(LOGITS[:4])
        cache.flush()
        cache.append(LOGITS[4:])
        assert "4 samples, 1 batch, unfinished" in run("info", path, status=UNFINISHED)
    assert_same_bits(spillcache.open(path)["output"], LOGITS)


def test_verify_passes_an_intact_cache_and_changes_nothing(finished):
    before = files_in(finished)
    assert run("verify", finished) == f"{finished} is intact\n"
    assert files_in(finished) == before


def test_verify_tells_unfinished_from_damaged(unfinished):
    report = json.loads(run("verify", "--json", unfinished, status=UNFINISHED))
    assert "rank 1" in report.pop("unfinished")
    assert report == {"path": str(unfinished), "problems": []}


def test_verify_names_the_damaged_field_and_file(damaged):
    problem, total = run("verify", damaged, status=DAMAGED).splitlines()
    assert "'logits'" in problem
    assert str(first_shard(damaged)) in problem
    assert total == "1 problem"
    assert json.loads(run("verify", "--json", damaged, status=DAMAGED))["problems"] == [problem]


def test_repair_says_what_it_forgot_and_info_shows_it_by_part(damaged):
    forgot, *_ = json.loads(run("repair", "--json", damaged))["done"]
    assert forgot.startswith("forgot 6 samples of rank 0")
    assert run("repair", damaged) == f"{damaged} needed no repair\n"
    write(damaged, [0, 1], mode="a", rank="any")
    first, second = json.loads(run("info", "--parts", "--json", damaged, status=UNFINISHED))["parts"]
    assert (first["state"], first["num_samples"], first["forgotten_samples"]) == ("sealed", 0, 6)
    assert (second["state"], second["num_samples"], second["rank"]) == ("closed", 2, None)
    assert second["samples_per_s"] > 0
    assert second["versions"]["spillcache"] == spillcache.__version__


def test_info_shows_the_bytes_that_no_commit_counts(finished):
    (finished / "_spillcache/state/work-0-left").write_bytes(bytes(3000))
    *_, headings, row = run("info", "--parts", finished).splitlines()
    assert row.split()[:3] == ["0", "closed", "6"]
    assert row[: headings.index("uncounted") + len("uncounted")].endswith(" kB")


def test_finish_makes_do_with_what_is_stored(unfinished):
    assert json.loads(run("finish", "--json", unfinished))["complete"]
    assert spillcache.open(unfinished).index.tolist() == [0, 2, 4]


@pytest.mark.parametrize(
    "args", [["-o", "hunter2"], ["hunter2=x"], ["-o", "token={hunter2"], ["-o", "x=hunter2"]]
)
def test_a_mistyped_option_is_not_repeated(args):
    command = [*COMMAND, "info", "s3://lab/x", "-o", "endpoint=http://127.0.0.1:1", *args]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert done.returncode == MISTAKE
    assert "hunter2" not in done.stdout + done.stderr


def test_merge_orders_its_sources_and_describes_the_result(tmp_path):
    sources = write(tmp_path / "even", [4, 0, 2]), write(tmp_path / "odd", [5, 3, 1])
    shown = run("merge", *sources, tmp_path / "all")
    merged = spillcache.open(tmp_path / "all")
    assert_same_bits(merged["logits"], LOGITS)
    assert shown == f"{merged!r}\n"


def test_merge_takes_a_budget_and_a_compression_and_answers_in_json(finished, tmp_path):
    dest = tmp_path / "plain"
    facts = json.loads(run("merge", "--json", "--budget-gb", 0.05, "--compression", "none", finished, dest))
    assert (facts["path"], facts["num_samples"]) == (str(dest), 6)
    assert first_shard(finished).stat().st_size < LOGITS.nbytes <= first_shard(dest).stat().st_size


def test_merge_never_writes_over_anything(finished, tmp_path):
    other = write(tmp_path / "other", [0])
    before = files_in(other)
    assert str(other) in refusal("merge", finished, other)
    assert files_in(other) == before


def test_merge_refuses_an_unfinished_source(unfinished, tmp_path):
    assert "rank 1" in refusal("merge", unfinished, tmp_path / "dest", status=UNFINISHED)
    assert not (tmp_path / "dest").exists()


def test_merge_stops_at_damage_and_leaves_no_result(damaged, tmp_path):
    assert "'logits'" in refusal("merge", damaged, tmp_path / "dest", status=DAMAGED)
    assert not (tmp_path / "dest").exists()


@pytest.mark.parametrize(
    ("args", "complaint"),
    [
        (["info", "{new}"], "no cache at {new}"),
        (["verify", "--json", "{cache}/logits"], "no cache at"),
        (["finish", "{new}"], "no cache at {new}"),
        (["repair", "{new}"], "no cache at {new}"),
        (["merge", "{cache}", "{new}", "-o", "region=eu-west-1"], "for URLs"),
        (["merge", "{cache}", "{new}", "--budget-gb", "0"], "budget_gb"),
        (["merge", "{cache}", "{cache}/zarr.json/dest"], "cannot merge to"),
    ],
)
def test_a_mistake_is_one_line(finished, tmp_path, args, complaint):
    places = {"cache": finished, "new": tmp_path / "new"}
    assert complaint.format(**places) in refusal(*(arg.format(**places) for arg in args))
    assert not places["new"].exists()


def test_a_reader_that_has_had_enough_causes_no_error_and_changes_no_verdict(damaged):
    reading, writing = os.pipe()
    os.close(reading)
    with open(writing, "wb") as pipe:
        done = subprocess.run([*COMMAND, "verify", damaged], stdout=pipe, stderr=subprocess.PIPE, timeout=60)
    assert (done.returncode, done.stderr) == (DAMAGED, b"")


def on_a_terminal(*args):
    """What the command prints into a pipe, and what it draws on the terminal that is its stderr."""
    termios = pytest.importorskip("termios")
    screen, terminal = os.openpty()
    termios.tcsetwinsize(terminal, (24, 100))
    env = {**os.environ, "TQDM_MININTERVAL": "0", "TQDM_MINITERS": "0"}  # draw every step, however quick
    with subprocess.Popen([*COMMAND, *args], stdout=subprocess.PIPE, stderr=terminal, env=env) as process:
        os.close(terminal)
        drawn = b""
        try:
            while data := os.read(screen, 4096):
                drawn += data
        except OSError:  # how Linux says that the other side has closed
            pass
        finally:
            os.close(screen)
        printed = process.stdout.read()
    assert process.returncode == OK
    return printed, drawn.decode()


@pytest.mark.parametrize(("name", "label"), [("verify", "verifying"), ("merge", "merging")])
def test_a_terminal_gets_a_progress_bar_that_fills_and_is_wiped(finished, tmp_path, name, label):
    dest = [tmp_path / "dest"] if name == "merge" else []
    printed, drawn = on_a_terminal(name, "--json", finished, *dest)
    *_, full, wiped = filter(None, drawn.split("\r"))
    assert full.startswith(f"{label}: 100%|")
    assert wiped.isspace()
    assert json.loads(printed)["unfinished"] is None


def test_storage_options_reach_an_object_store(finished):
    with Server().running() as server:
        options = [f"--storage-option={key}={value}" for key, value in server.options.items()]
        options += ["-o", 'client_options={"allow_http": true}']
        url = "s3://lab/command.zarr"
        assert run("merge", finished, url, *options) == run("info", url, *options)
        assert_same_bits(spillcache.open(url, storage_options=server.options)["logits"], LOGITS)


def test_info_describes_the_values_when_asked(finished):
    assert "histogram" not in run("info", finished)
    assert "logits       30,000    0   2.5" in run("info", finished, "--stats")
    stats = json.loads(run("info", finished, "--stats", "--json"))["stats"]
    assert (stats["logits"]["max"], sum(stats["text/tokens"]["histogram"][0])) == (5, 15)


def test_diff_says_whether_two_caches_agree(finished, tmp_path):
    view, other = spillcache.open(finished), tmp_path / "other.zarr"
    view.assign({"logits": view["logits"] + np.array([0, 0.5, 0, 0, 0, 0], np.float32)[:, None]}).save(other)
    assert "1 of 3 fields differ" in run("diff", finished, other, status=DIFFERENT)
    assert "equal, 6 samples" in run("diff", finished, other, "--atol", 0.5, "--keys", "logits")
    found = json.loads(run("diff", finished, other, "--json", status=DIFFERENT))
    assert (found["equal"], found["fields"]["logits"]["worst"]) == (False, [1])
    assert refusal("diff", finished, other, "--keys", "nope").startswith(
        "spillcache: 'nope' matches no field"
    )


def test_export_writes_a_whole_file_or_none(finished, tmp_path):
    out = tmp_path / "out"
    run("export", finished, out / "logits.npy", "--keys", "logits")
    assert_same_bits(np.load(out / "logits.npy"), LOGITS)
    assert "exists" in refusal("export", finished, out / "logits.npy", "--keys", "logits")
    run("export", finished, out / "all.parquet", "--keys", "text", "--index", "at")
    assert pq.read_table(out / "all.parquet").to_pylist()[2] == {"text/tokens": [0, 1], "at": 2}
    first_shard(finished).write_bytes(b"")
    refusal("export", finished, out / "damaged.parquet", status=DAMAGED)
    assert sorted(os.listdir(out)) == ["all.parquet", "logits.npy"]
