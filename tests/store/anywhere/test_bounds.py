"""Writing to a URL takes the budget's memory, and a few shards of local disk."""

import json

from tests.support import SLACK_GB, files_in, peak_growth_gb


def test_memory_and_local_disk_stay_bounded(s3, bucket, tmp_path):
    used = []

    def look(request):
        if request.method == "PUT" and "/output/c." in request.path:
            used.append(sum(_sizes(tmp_path)))

    setup = """
        import json, obstore
        rows = np.random.default_rng(0).integers(0, 256, (4, 1 << 19), np.uint8)
        options = {"storage_options": json.loads(sys.argv[2]), "tmp_dir": sys.argv[3]}
    """
    work = """
        with spillcache.SpillCache(sys.argv[1], budget_gb=0.02, threads=4, **options) as cache:
            for number in range(120):
                cache.append(rows)
                if number == 30:
                    cache.flush()
    """
    s3.intercept = look
    assert peak_growth_gb(setup, work, bucket.path, json.dumps(bucket.options), tmp_path) < 0.02 + SLACK_GB
    assert 0 < max(used) <= 6 * 17_000_000  # a shard for each thread, and the column's last two
    assert (files_in(tmp_path), bucket.open()["output"].shape) == ({}, (480, 1 << 19))
    bucket.remove()


def _sizes(folder):
    while True:
        try:
            return files_in(folder).values()
        except FileNotFoundError:  # the writer has just sent one
            continue
