"""One writer's run: choosing its feed, checking what is stored, and storing the rest."""

import itertools
from collections.abc import Callable, Iterable

from spillcache._base.index import Index, as_list
from spillcache._predict.check import Check
from spillcache._predict.feeds.by_count import CountFeed
from spillcache._predict.feeds.by_key import KeyFeed
from spillcache._predict.feeds.by_sampler import SamplerFeed
from spillcache._predict.feeds.feed import Feed
from spillcache._predict.loading import loaders
from spillcache._predict.model.job import Job
from spillcache._predict.provenance import Provenance, Recorded
from spillcache._predict.store import Options, Run, Stored


def ranks_of(loader: loaders.Loader, options: Options) -> dict[str, int]:
    """The rank and the world size of the loader's share, unless the options say that it is no rank's."""
    share = loaders.share_of(loader)
    if share is None or options.get("rank") == "any" or options.get("world_size") == 1:
        return {}
    ranks = {"rank": share.rank, "world_size": share.world_size}
    for name, value in ranks.items():
        if options.get(name, value) != value:
            raise ValueError(f"{name}={options[name]} contradicts the loader, which has {value}")
    return ranks


def names_in(index: object) -> Index | None:
    """`predict`'s index, if it lists names and is no key of the batch."""
    if isinstance(index, str | bytes) or not isinstance(index, Iterable):
        return None
    return as_list(index, "index")


def feed_for(
    loader: loaders.Loader, index: object, options: Options, stored: Stored | None, check: bool
) -> Feed:
    if not (isinstance(loader, Iterable) or hasattr(loader, "__getitem__")):
        raise TypeError(f"loader must be an iterable of batches, got a {type(loader).__name__}")
    batched = loader if loaders.names_its_batches(loader) else None
    if (names := names_in(index)) is not None:
        if batched is None:
            raise TypeError(
                "a list of names as index needs a DataLoader with a batch size, over a map-style data set. "
                "Otherwise put each sample's name in the batch, and pass its key as index."
            )
        return SamplerFeed(batched, names, options, check)
    if index != "auto":
        return CountFeed(loader) if index is None else KeyFeed(loader, index)
    if batched is not None:
        return _feed_by_position(batched, options, stored, check)
    if options.get("rank") == "any":
        raise ValueError("rank='any' needs an index, and the loader shows none. Pass a key of the batch.")
    if stored and stored.own_batches and not stored.indexed:  # it was begun that way
        return CountFeed(loader)
    return _feed_in_order(loader)


def _feed_by_position(loader: loaders.Batched, options: Options, stored: Stored | None, check: bool) -> Feed:
    """The sampler gives the index, unless its positions would say nothing, or not what is stored."""
    if options.get("rank") == "any" or (stored and stored.indexed):
        return SamplerFeed(loader, None, options, check)
    sequential = loaders.is_sequential(loader)
    if sequential and options.get("world_size", 1) != 1:  # each rank has a data set of its own
        return CountFeed(loader, options.get("rank", 0) if check else None)
    if stored:  # it was begun without an index
        return CountFeed(loader)
    if loaders.starts_midway(loader) or (sequential and not loaders.keeps_its_turn(loader)):
        return _feed_in_order(loader)
    return SamplerFeed(loader, None, options, check)


def _feed_in_order(loader: loaders.Loader) -> Feed:
    if why := loaders.why_order_matters(loader):
        raise ValueError(
            f"the loader does not show which samples a batch holds, and {why}. Put an id in the batch and "
            "pass its key as index, or pass index=None to store the rows as they come."
        )
    return CountFeed(loader)


def resume(job: Job, feed: Feed, stored: Stored | None, options: Options, check: bool) -> Provenance:
    """Refuse a cache that was made from something else. This writes nothing."""
    provenance = Provenance(job, feed.indexed_by, Recorded.of(stored) if stored else None)
    if stored:
        feed.resume(stored, Check(job, stored, provenance, options, check))
    return provenance


def fill(
    run: Run,
    job: Job,
    feed: Feed,
    provenance: Provenance,
    max_batches: int | None,
    report: Callable[[], object],
    *,
    racing: bool = False,
) -> bool:
    """Store the feed's batches, and `report` after each.

    Tasks that are `racing` have found nothing stored to check themselves against. The first of them to have a
    batch commits it at once. Each of the others stores nothing and returns `False`, to resume from that.
    """
    count = 0
    for item in itertools.islice(feed.items(run), max_batches):
        outputs = job(item.batch)
        if not count and not run.temporary:
            provenance.record(run)  # only now: a GPU has a batch to work on, and lazy modules have weights
        if not count and racing and not run.is_first():
            return False
        if not item.is_padding:
            feed.store(run, outputs, item.index)
        if not count and racing:
            run.cache.flush()
        del item, outputs  # or the device would hold two batches' outputs at once
        count += 1
        report()
    if count == max_batches and count != feed.num_batches:
        run.leave_unfinished()
    return True
