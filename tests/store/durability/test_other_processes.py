"""A live writer's neighbours: second writers, readers, and its own forked children."""

import os
import signal

import pytest

import spillcache
from spillcache import CacheLockedError, IncompleteCacheError, SpillCache
from tests.store.durability import SOAK, writer


def assert_locked(path):
    for mode in "xaw":
        with pytest.raises(CacheLockedError, match="live writer"):
            SpillCache(path, mode=mode)
    with pytest.raises(CacheLockedError):
        spillcache.remove(path)


def test_a_second_writer_is_refused_and_disturbs_nothing(path):
    code = """
        with writer.resume(path, checkpoint_s=None) as cache:
            writer.fill(cache, 30)
            writer.say(cache.stats().spilled)
            sys.stdin.readline()
    """
    with writer.started(code, path) as process:
        assert process.stdout.readline() == "True\n", process.stderr.read()
        assert_locked(path)
        with pytest.raises(IncompleteCacheError):
            spillcache.open(path, wait_s=0.01)
        process.stdin.close()
        writer.assert_unbroken(spillcache.open(path, wait_s=60), 30)


def test_a_forked_child_neither_releases_the_lock_nor_commits_nor_keeps_the_lock(path):
    code = """
        import warnings
        warnings.filterwarnings("ignore", ".*multi-threaded.*fork", DeprecationWarning)
        with writer.resume(path, checkpoint_s=None) as cache:
            writer.fill(cache, 2)
            cache.flush()
            writer.fill(cache, 3)
            if not os.fork():
                sys.exit()  # through `with`, finalizers and exit handlers
            assert os.wait()[1] == 0
            if not os.fork():
                writer.say("forked")
                writer.say(sys.stdin.readline().strip())
                os._exit(0)
            signal.pause()
    """
    with writer.started(code, path) as process:
        assert process.stdout.readline() == "forked\n", process.stderr.read()
        assert_locked(path)
        writer.assert_unbroken(spillcache.open(path, partial=True), 2)
        process.kill()
        assert process.wait() == -signal.SIGKILL
        with writer.resume(path) as cache:
            writer.fill(cache, 4)
        assert process.communicate("the child was alive\n", timeout=60) == ("the child was alive\n", "")
    writer.assert_unbroken(spillcache.open(path), 4)


@pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork:DeprecationWarning")
def test_a_forked_child_cannot_write_and_does_not_hang(path):
    with writer.resume(path) as cache:
        writer.fill(cache, 2)
        if not (child := os.fork()):
            refusals = 0
            try:
                signal.signal(signal.SIGALRM, signal.SIG_DFL)
                signal.alarm(60)
                for call in lambda: cache.append(writer.batch(9)), cache.flush:
                    with pytest.raises((ValueError, RuntimeError), match=r"fork|process"):
                        call()
                    refusals += 1
            finally:
                os._exit(refusals)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 2
    writer.assert_unbroken(spillcache.open(path), 2)


def test_partial_views_are_exact_while_commits_replace_and_move_their_files(path):
    code = """
        with writer.resume(path) as cache:
            for number in range(int(sys.argv[2])):
                writer.say(number)
                sys.stdin.readline()  # each commit then runs while the reader reads
                cache.append(writer.batch(number))
                cache.flush()
    """
    count, views = 100 if SOAK else 12, []
    with writer.started(code, path, count) as process:
        for number in range(count):
            assert process.stdout.readline(), process.stderr.read()
            unread = spillcache.open(path, partial=True)
            views.append((unread, number))
            process.stdin.write("\n")
            process.stdin.flush()
            view = unread
            while view.num_batches == number:
                assert not process.poll(), process.stderr.read()
                view = spillcache.open(path, partial=True)
                writer.assert_unbroken(view, view.num_batches)
            writer.assert_unbroken(*views[number // 2])
        assert process.wait(60) == 0
    for view, number in views:
        writer.assert_unbroken(view, number)
