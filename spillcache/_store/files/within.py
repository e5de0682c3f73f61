"""A directory of a store, as a store."""

from spillcache._store.files.store import File, Store


class Within:
    def __init__(self, store: Store, directory: str) -> None:
        self.store, self._directory = store, directory
        self.root, self.remote = store.root, store.remote

    def locate(self, name: str) -> str:
        return self.store.locate(self._outer(name))

    def names(self, directory: str) -> list[str]:
        return self.store.names(self._outer(directory))

    def open(self, name: str) -> File:
        return self.store.open(self._outer(name))

    def _outer(self, name: str) -> str:
        return f"{self._directory}/{name}".rstrip("/")
