"""A place for a cache, in a folder or a bucket, whose files a test can look at and change."""

import functools
import uuid

import obstore.store

import spillcache
from tests.store.ranks import samples
from tests.support import files_in


class Place:
    """`place.open(partial=True)` is `spillcache.open(place.path, partial=True, storage_options=...)`."""

    options = None

    def __getattr__(self, name):
        function = samples.write if name == "write" else getattr(spillcache, name)
        return functools.partial(function, self.path, storage_options=self.options)

    def task(self, **options):
        return self.SpillCache(mode="a", rank="any", **options)

    def files(self):
        return {name: self.read(name) for name in self.names()}

    def change(self, files):
        """Give each name these bytes, or with `None` delete it."""
        for name, data in files.items():
            self.delete(name) if data is None else self.put(name, data)


class InFolder(Place):
    remote = False

    def __init__(self, parent):
        self.path = parent / uuid.uuid4().hex

    def another(self):
        return InFolder(self.path.parent)

    def names(self):
        return {file.relative_to(self.path).as_posix() for file in files_in(self.path)}

    def read(self, name):
        return (self.path / name).read_bytes()

    def put(self, name, data):
        (self.path / name).parent.mkdir(parents=True, exist_ok=True)
        (self.path / name).write_bytes(data)

    def delete(self, name):
        (self.path / name).unlink()


class InBucket(Place):
    remote = True

    def __init__(self, options, bucket="s3://lab"):
        self.path, self.options = f"{bucket}/{uuid.uuid4().hex}/preds.zarr", options

    def another(self):
        return InBucket(self.options)

    @functools.cached_property
    def _objects(self):
        options = {key: value for key, value in self.options.items() if key != "client_options"}
        return obstore.store.from_url(self.path, **options, client_options={"allow_http": True})

    def names(self):
        return {entry["path"] for page in self._objects.list() for entry in page}

    def read(self, name):
        return self._objects.get(name).bytes().to_bytes()

    def put(self, name, data):
        self._objects.put(name, data)

    def delete(self, name):
        self._objects.delete(name)
