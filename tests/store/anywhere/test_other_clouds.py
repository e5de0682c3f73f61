"""gs:// and az:// URLs, through the real client and a stand-in for the few requests that a cache needs."""

import json
import zlib

import pytest
from werkzeug.wrappers import Request, Response

import spillcache
from tests.store.anywhere.loopback import serving
from tests.store.ranks.samples import assert_holds, write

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
    objects = {}

    def listing(prefix, delimiter):
        entries = set()
        for key, data in objects.items():
            if key.startswith(prefix):
                head, slash, _ = key.removeprefix(prefix).partition("/")
                nested = delimiter and slash
                entries.add(
                    cloud.folder.format(f"{prefix}{head}/") if nested else cloud.file.format(key, len(data))
                )
        return cloud.listing.format("".join(sorted(entries)))

    @Request.application
    def answer(request):
        key = request.path.removeprefix("/bucket").lstrip("/")
        if not key:
            return Response(listing(request.args.get("prefix", ""), request.args.get("delimiter")))
        if request.method == "DELETE":
            objects.pop(key, None)
            return Response(status=202)
        if request.method == "PUT":
            objects[key] = request.get_data()
        if key not in objects:
            return Response(status=404)
        headers = {"ETag": f'"{zlib.crc32(objects[key])}"', "Last-Modified": MODIFIED}
        headers["x-goog-generation"] = str(zlib.crc32(objects[key]))
        response = Response(objects[key], headers=headers)
        return response.make_conditional(request, accept_ranges=True, complete_length=len(objects[key]))

    return answer


@pytest.mark.parametrize("cloud", [Google, Azure])
def test_a_cache_is_merged_opened_and_verified_there(path, cloud):
    write(path, [3, 0], [2, 1])
    url = f"{cloud.scheme}://bucket/preds.zarr"
    with serving(bucket_of(cloud)) as endpoint:
        options = {**cloud.options(endpoint), "client_options": {"allow_http": True}}
        with pytest.raises(spillcache.CacheNotFoundError):
            spillcache.open(url, storage_options=options)
        spillcache.merge(path, url, storage_options=options)
        assert_holds(spillcache.open(url, storage_options=options), range(4))
        assert spillcache.verify(url, storage_options=options) == []
