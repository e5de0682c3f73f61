"""`fake` is the late-finishing GPU. A test that takes `gpu` runs on that, and on a real one if it can."""

import threading

import pytest
import torch

from spillcache._batch import arrays, uploads
from tests.batch.cuda_torch.fake import FakeGpu


class RealGpu:
    """The part of the fake's interface that a CUDA device can offer."""

    def put(self, tensor, device=0):
        with torch.cuda.device(device % torch.cuda.device_count()):
            pinned = tensor.pin_memory()
            torch.cuda._sleep(2_000_000)  # about a millisecond, so that the host runs ahead
            return pinned.to("cuda", non_blocking=True)

    def finish(self):
        torch.cuda.synchronize()

    def side_stream(self):
        return torch.cuda.stream(torch.cuda.Stream())


@pytest.fixture
def fake(monkeypatch):
    gpu = FakeGpu()
    gpu.install(monkeypatch)
    yield gpu
    uploads.ring.release()  # its buffers are pinned only for this fake
    assert gpu.threads <= {threading.current_thread()}, "a CUDA call left the caller's thread"


@pytest.fixture
def small_pieces(monkeypatch):
    """So that a few megabytes are enough to be cut up on a device."""
    monkeypatch.setattr(arrays, "GPU_PIECE_SIZE", arrays.PIECE_SIZE)


@pytest.fixture(
    params=[pytest.param("fake", marks=pytest.mark.fake_gpu), pytest.param("real", marks=pytest.mark.gpu)]
)
def gpu(request):
    return request.getfixturevalue("fake") if request.param == "fake" else RealGpu()
