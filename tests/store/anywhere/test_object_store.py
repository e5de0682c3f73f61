"""Caches are published to S3 by `merge`, and read from it by ranges."""

import functools
import itertools
import pickle
import sys
import threading
from pathlib import Path

import boto3
import numpy as np
import obstore.store
import pytest
import zarr
from obstore.auth.boto3 import Boto3CredentialProvider

import spillcache
from spillcache import CacheNotFoundError, IncompleteCacheError, SpillCache
from tests.store.anywhere.s3 import REAL
from tests.store.ranks.samples import assert_holds, dense, write
from tests.support import assert_same_bits, files_in, run_python

X = np.random.default_rng(0).random((6000, 512), np.float32)
CHUNK_NBYTES = 256 * 1024
PUBLISHED = "s3://lab/runs/published.zarr"


@pytest.fixture(scope="module", autouse=True)
def published(server, tmp_path_factory):
    path = tmp_path_factory.mktemp("source") / "preds.zarr"
    with SpillCache(path, attrs={"split": "test"}) as cache:
        cache.append({"x": X[::-1]}, index=np.arange(len(X))[::-1])
    spillcache.merge(path, PUBLISHED, storage_options=server.options)


@pytest.fixture
def url(tmp_path):
    return f"s3://lab/{tmp_path.name}/preds.zarr"


def objects_under(s3, url):
    listing = s3.client.list_objects_v2(Bucket="lab", Prefix=url.removeprefix("s3://lab/"))
    return {entry["Key"]: entry["Size"] for entry in listing.get("Contents", [])}


def copy_up(s3, path, url):
    """As `aws s3 sync` would."""
    for file in files_in(path):
        key = f"{url.removeprefix('s3://lab/')}/{file.relative_to(path).as_posix()}"
        s3.client.put_object(Bucket="lab", Key=key, Body=file.read_bytes())


def test_a_published_cache_reads_back_exactly(s3):
    view = spillcache.open(PUBLISHED + "/", storage_options=s3.options)
    assert view.attrs == {"split": "test"}
    assert_same_bits(view["x"], X)
    assert_same_bits(view["x"][[5999, 3], ::7], X[[5999, 3], ::7])
    assert_same_bits(view["x"].argmax(axis=1), X.argmax(axis=1))
    assert spillcache.verify(PUBLISHED, storage_options=s3.options) == []
    assert {exchange.method for exchange in s3.exchanges} <= {"GET", "HEAD"}


def test_stock_zarr_reads_it_too(s3):
    objects = obstore.store.from_url(PUBLISHED, **s3.options, client_options={"allow_http": True})
    store = zarr.storage.ObjectStore(objects, read_only=True)
    group = zarr.open_group(store, mode="r")
    assert "x" in list(group.keys())
    assert_same_bits(group["x"][:], X)


def test_ragged_and_string_fields_go_up_and_come_down_again(s3, path, url, tmp_path):
    write(path, [4, 0], [2], rank=0, world_size=2)
    write(path, [3, 1], [0], rank=1, world_size=2)
    assert_holds(spillcache.merge(path, url, storage_options=s3.options), range(5))
    spillcache.merge(url, tmp_path / "local", storage_options=s3.options)
    assert_same_bits(zarr.open_group(tmp_path / "local", mode="r")["dense"][:], dense(range(5)))


def test_odd_field_names_survive_the_trip(s3, path, url):
    outputs = {name: np.full(2, i) for i, name in enumerate(["a b", "100%", "é?#", "Ab", "aB", "..", "x+y"])}
    with SpillCache(path) as cache:
        cache.append(outputs)
    copy_up(s3, path, url + ".copy")
    spillcache.merge(path, url, storage_options=s3.options)
    for address in [url, url + ".copy"]:
        view = spillcache.open(address, storage_options=s3.options)
        assert {name: field[0] for name, field in view.items()} == {n: v[0] for n, v in outputs.items()}


def test_the_files_of_several_ranks_open_where_they_were_copied(s3, path, url):
    write(path, [2, 0], rank=0, world_size=2)
    copy_up(s3, path, url)
    with pytest.raises(IncompleteCacheError, match="rank"):
        spillcache.open(url, storage_options=s3.options)
    write(path, [1, 0], rank=1, world_size=2)
    copy_up(s3, path, url)
    assert_holds(spillcache.open(url, storage_options=s3.options), range(3))


def test_one_row_fetches_one_chunk_and_its_index(s3):
    lazy = spillcache.open(PUBLISHED, storage_options=s3.options)["x"]
    assert sum(exchange.nbytes for exchange in s3.exchanges) < CHUNK_NBYTES / 2
    for row, requests in [(3000, 2), (10, 1)]:  # the shard's index is remembered
        s3.exchanges.clear()
        assert_same_bits(lazy[row], X[row])
        assert len(s3.exchanges) == requests
        assert sum(exchange.nbytes for exchange in s3.exchanges) < 1.1 * CHUNK_NBYTES


def test_neighbouring_chunks_are_fetched_together(s3):
    lazy = spillcache.open(PUBLISHED, storage_options=s3.options)["x"]
    for scan in [np.asarray, np.max]:
        s3.exchanges.clear()
        scan(lazy)
        assert len(s3.exchanges) <= X.nbytes / CHUNK_NBYTES / 4
        assert sum(exchange.nbytes for exchange in s3.exchanges) < 1.1 * X.nbytes


def test_distant_chunks_are_fetched_at_the_same_time(s3):
    lazy = spillcache.open(PUBLISHED, storage_options=s3.options)["x"]
    lazy[1000]
    meeting = threading.Barrier(3)

    def wait_for_the_others(request):
        try:
            meeting.wait(20)
        except threading.BrokenBarrierError:
            return

    s3.intercept = wait_for_the_others
    s3.exchanges.clear()
    assert_same_bits(lazy[[0, 3000, 5999]], X[[0, 3000, 5999]])
    assert len(s3.exchanges) == 3
    assert not meeting.broken


def test_a_server_that_fails_now_and_then_is_asked_again(s3, path, url):
    count = itertools.count()
    s3.intercept = lambda request: 503 if next(count) % 9 == 0 else None
    write(path, [1, 0])
    spillcache.merge(path, url, storage_options=s3.options)
    assert_holds(spillcache.open(url, storage_options=s3.options), [0, 1])
    assert next(count) > 18


def test_a_refused_read_is_an_os_error_and_not_taken_for_damage_or_absence(s3):
    lazy = spillcache.open(PUBLISHED, storage_options=s3.options)["x"]
    s3.intercept = lambda request: 403
    for read in [lambda: lazy[0], lambda: spillcache.open(PUBLISHED, storage_options=s3.options)]:
        with pytest.raises(PermissionError, match=r"published\.zarr") as caught:
            read()
        assert not isinstance(caught.value, CacheNotFoundError | spillcache.CorruptCacheError)
    s3.intercept = lambda request: None
    assert_same_bits(lazy[0], X[0])


def test_a_remote_view_pickles_to_another_process(s3):
    payload = pickle.dumps(spillcache.open(PUBLISHED, storage_options=s3.options))
    code = "import pickle, sys; print(pickle.loads(bytes.fromhex(sys.argv[1]))['x'][77].argmax())"
    assert int(run_python(code, payload.hex())) == X[77].argmax()


def test_a_remote_view_read_in_the_parent_works_after_a_fork(s3):
    code = """
        import os, pickle, signal, sys, warnings
        warnings.filterwarnings("ignore", ".*use of fork")
        lazy = pickle.loads(bytes.fromhex(sys.argv[1]))
        lazy[0]
        if os.fork() == 0:
            signal.alarm(20)
            print(lazy[4000].argmax(), flush=True)
            os._exit(0)
        sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
    """
    payload = pickle.dumps(spillcache.open(PUBLISHED, storage_options=s3.options)["x"])
    assert int(run_python(code, payload.hex())) == X[4000].argmax()


@pytest.mark.parametrize("missing", ["s3://no-such-bucket/preds.zarr", "s3://lab/runs/published"])
def test_a_missing_bucket_or_prefix_is_named(s3, missing):
    for read in [spillcache.open, spillcache.verify]:
        with pytest.raises(CacheNotFoundError, match=missing):
            read(missing, storage_options=s3.options)


def test_merging_to_a_missing_bucket_names_it(s3, path):
    s3.intercept = lambda request: 404 * REAL  # SeaweedFS would make the bucket
    write(path, [0])
    with pytest.raises(spillcache.SpillCacheError, match="no-such-bucket"):
        spillcache.merge(path, "s3://no-such-bucket/preds.zarr", storage_options=s3.options)


def test_merging_never_writes_over_a_cache_or_other_objects(s3, path):
    write(path, [0])
    s3.client.put_object(Bucket="lab", Key="notes/todo.txt", Body=b"keep")
    s3.exchanges.clear()
    for taken in [PUBLISHED, "s3://lab/notes"]:
        with pytest.raises(spillcache.CacheExistsError):
            spillcache.merge(path, taken, storage_options=s3.options)
    assert {exchange.method for exchange in s3.exchanges} <= {"GET", "HEAD"}


def refuse_writes_after(allowed):
    count = itertools.count()
    return lambda request: 403 if request.method not in ("GET", "HEAD") and next(count) >= allowed else None


def test_an_upload_cut_off_at_any_point_never_opens_and_can_be_repeated(s3, path, bucket):
    with SpillCache(path) as cache:
        cache.append(X[:3])
    spillcache.merge(path, bucket.path, storage_options=s3.options)
    uploads = sum(exchange.method == "PUT" for exchange in s3.exchanges)
    assert uploads >= 3

    for allowed in range(uploads):
        place, s3.intercept = bucket.another(), refuse_writes_after(allowed)
        merge = functools.partial(spillcache.merge, path, place.path, storage_options=s3.options)
        with pytest.raises(spillcache.WriteError, match="s3://lab"):
            merge()
        with pytest.raises((CacheNotFoundError, IncompleteCacheError)) as caught:
            place.open()
        s3.intercept = lambda request: None
        if committed := "It has 3 samples" in str(caught.value):  # as in a folder, rows are not lightly lost
            with pytest.raises(spillcache.CacheExistsError, match="overwrite=True"):
                merge()
        assert_same_bits(merge(overwrite=committed)["output"], X[:3])


@pytest.mark.parametrize("damage", ["deleted", "overwritten"])
def test_a_damaged_object_is_an_error_and_verify_names_it(s3, path, url, damage):
    with SpillCache(path) as cache:
        cache.append(X[:100])
    spillcache.merge(path, url, storage_options=s3.options)
    sizes = objects_under(s3, url)
    shard = max(sizes, key=sizes.get)
    if damage == "deleted":
        s3.client.delete_object(Bucket="lab", Key=shard)
    else:
        s3.client.put_object(Bucket="lab", Key=shard, Body=b"short")
    with pytest.raises(spillcache.CorruptCacheError):
        spillcache.open(url, storage_options=s3.options)["output"][0]
    assert "output" in str(spillcache.verify(url, storage_options=s3.options))


def test_a_missing_client_names_the_extra_to_install(s3, monkeypatch):
    for name in [name for name in sys.modules if name.partition(".")[0] == "obstore"]:
        monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(ImportError, match=r"spillcache\[remote\]"):
        spillcache.open(PUBLISHED, storage_options=s3.options)


@pytest.mark.parametrize("url", ["s3://lab/run#1", "s3://lab/run?1", Path("s3://lab/run")])
def test_a_url_that_would_mean_another_place_is_refused(s3, url):
    with pytest.raises(ValueError, match="URL"):
        spillcache.merge(
            spillcache.open(PUBLISHED, storage_options=s3.options), url, storage_options=s3.options
        )


@pytest.mark.parametrize("name", ["endpoint", "endpoint_url", "aws_endpoint", "config", "AWS_ENDPOINT_URL"])
def test_an_http_endpoint_needs_no_further_option(s3, name, monkeypatch):
    options = dict(s3.options)
    endpoint = options.pop("endpoint")
    if name.isupper():
        monkeypatch.setenv(name, endpoint)
    else:
        options[name] = {"endpoint": endpoint} if name == "config" else endpoint
    assert_same_bits(spillcache.open(PUBLISHED, storage_options=options)["x"][0], X[0])
    with pytest.raises(ValueError, match="storage_options"):
        spillcache.open(PUBLISHED, storage_options=options | {"client_options": "x"})


def test_a_status_in_a_name_is_not_taken_for_the_servers(s3):
    s3.intercept = lambda request: 400
    with pytest.raises(OSError, match="Injected400") as caught:
        spillcache.open("s3://lab/404 Not Found", storage_options=s3.options)
    assert type(caught.value) is OSError


def test_a_profile_is_used_through_a_credential_provider(s3, tmp_path, monkeypatch):
    (tmp_path / "keys").write_text("[lab]\naws_access_key_id = made-up\naws_secret_access_key = made-up\n")
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "another")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "keys"))
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    provider = Boto3CredentialProvider(boto3.Session(profile_name="lab", region_name="us-east-1"))
    s3.intercept = lambda request: None if "=made-up/" in request.headers["Authorization"] else 403
    options = {"endpoint": s3.options["endpoint"], "credential_provider": provider}
    assert_same_bits(spillcache.open(PUBLISHED, storage_options=options)["x"][0], X[0])


def test_added_fields_go_up_in_a_plain_copy_and_in_a_merge(s3, path, url):
    write(path, [2, 0], rank=0, world_size=2)
    write(path, [1, 0], rank=1, world_size=2)
    spillcache.add_fields(path, {"y": X[:3]}).save(f"{url}.saved", storage_options=s3.options)
    copy_up(s3, path, url)
    for address in url, f"{url}.saved":
        view = spillcache.open(address, storage_options=s3.options)
        assert_same_bits(pickle.loads(pickle.dumps(view))["y"], X[:3])
        assert spillcache.verify(address, storage_options=s3.options) == []
