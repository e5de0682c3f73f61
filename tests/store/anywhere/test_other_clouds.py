"""gs:// and az:// URLs, through the real client and a stand-in for the few requests that a cache needs."""

import itertools
import json
import re
import threading
import urllib.parse

import pytest
from werkzeug.wrappers import Request, Response

import spillcache
from tests.store.anywhere.loopback import serving
from tests.store.anywhere.places import InBucket
from tests.store.ranks.samples import assert_holds, batch, write

MODIFIED = "Mon, 01 Jan 2024 00:00:00 GMT"


class Google:
    scheme = "gs"
    listing = "<ListBucketResult>{}</ListBucketResult>"
    folder = "<CommonPrefixes><Prefix>{}</Prefix></CommonPrefixes>"
    file = (
        "<Contents><Key>{}</Key><Size>{}</Size><LastModified>2024-01-01T00:00:00Z</LastModified></Contents>"
    )

    @staticmethod
    def options(endpoint):
        account = dict.fromkeys(["client_email", "private_key", "private_key_id"], "")
        account |= {"gcs_base_url": endpoint, "disable_oauth": True}
        return {"service_account_key": json.dumps(account)}


class Azure:
    scheme = "az"
    listing = "<EnumerationResults><Blobs>{}</Blobs></EnumerationResults>"
    folder = "<BlobPrefix><Name>{}</Name></BlobPrefix>"
    file = (
        "<Blob><Name>{}</Name><Properties><Content-Length>{}</Content-Length><Content-Type>none</Content-Type>"
        f"<Last-Modified>{MODIFIED}</Last-Modified></Properties></Blob>"
    )

    @staticmethod
    def options(endpoint):
        return {"endpoint": endpoint, "account_name": "test", "account_key": "dGVzdA=="}


def bucket_of(cloud):
    objects, versions, numbers, atomic = {}, {}, itertools.count(1), threading.Lock()

    def listing(prefix, delimiter):
        entries = set()
        for key in versions:  # like SeaweedFS, it goes on listing directories that have been emptied
            if key.startswith(prefix):
                head, slash, _ = key.removeprefix(prefix).partition("/")
                if delimiter and slash:
                    entries.add(cloud.folder.format(f"{prefix}{head}/"))
                elif key in objects:
                    entries.add(cloud.file.format(key, len(objects[key])))
        return cloud.listing.format("".join(sorted(entries)))

    def key_of(path):
        return urllib.parse.unquote(path).partition("bucket")[2].lstrip("/")

    def delete_batch(request):
        """Azure's way to delete."""
        parts = []
        for number, path in enumerate(re.findall(r"^DELETE (\S+)", request.get_data(as_text=True), re.M)):
            status = "404 Not Found" if objects.pop(key_of(path), None) is None else "202 Accepted"
            heading = f"Content-Type: application/http\r\nContent-ID: {number}"
            parts.append(f"--part\r\n{heading}\r\n\r\nHTTP/1.1 {status}\r\n\r\n")
        return Response("".join(parts) + "--part--\r\n", 202, content_type="multipart/mixed; boundary=part")

    def put(key, headers, data):
        now = str(versions[key]) if key in objects else "0"
        wanted = headers.get("x-goog-if-generation-match") or headers.get("If-Match", now).strip('"')
        if wanted != now or ("If-None-Match" in headers and key in objects):
            return 412
        source = headers.get("x-goog-copy-source") or headers.get("x-ms-copy-source")
        if source and (data := objects.get(key_of(source))) is None:
            return 404
        objects[key], versions[key] = data, next(numbers)
        return None

    @Request.application
    def answer(request):
        key = request.path.removeprefix("/bucket").lstrip("/")
        with atomic:
            if request.method == "POST":
                return delete_batch(request)
            if not key:
                return Response(listing(request.args.get("prefix", ""), request.args.get("delimiter")))
            if request.method == "DELETE":
                return Response(status=404 if objects.pop(key, None) is None else 204)
            if request.method == "PUT" and (refusal := put(key, request.headers, request.get_data())):
                return Response(status=refusal)
            if key not in objects:
                return Response(status=404)
            data, version = objects[key], str(versions[key])
        headers = {"ETag": f'"{version}"', "Last-Modified": MODIFIED, "x-goog-generation": version}
        return Response(data, headers=headers).make_conditional(request, True, len(data))

    return answer


@pytest.fixture(params=[Google, Azure])
def cloud(request):
    with serving(bucket_of(request.param)) as endpoint:
        options = request.param.options(endpoint) | {"client_options": {"allow_http": True}}
        yield InBucket(options, f"{request.param.scheme}://bucket")


def test_a_cache_is_merged_opened_and_verified_there(path, cloud):
    write(path, [3, 0], [2, 1])
    with pytest.raises(spillcache.CacheNotFoundError):
        cloud.open()
    spillcache.merge(path, cloud.path, storage_options=cloud.options)
    assert_holds(cloud.open(), range(4))
    assert cloud.verify() == []


def test_a_cache_lives_its_whole_life_there(cloud):
    slow = cloud.task()
    for number in 2, 3:
        slow.append(batch([number]), index=[number])
        slow.flush()
    cloud.write([1, 0], mode="a", rank="any")
    assert_holds(cloud.finish(), range(4))
    slow.append(batch([4]), index=[4])
    with pytest.raises(spillcache.WriteError, match="sealed"):
        slow.close()
    assert cloud.add_fields({"more": [5, 6, 7, 8]})["more"][:].tolist() == [5, 6, 7, 8]
    assert "more" not in cloud.drop_fields("more")
    assert (cloud.verify(), cloud.repair()) == ([], [])
    cloud.write([0], mode="w")
    assert_holds(cloud.open(), [0])
    cloud.remove()
    with pytest.raises(spillcache.CacheNotFoundError, match="nothing is there"):
        cloud.open()
    assert cloud.names() == set()
    cloud.write([1])
    assert_holds(cloud.open(), [1])
