"""CUDA's buffers, streams and graphs on a real GPU. They need no TensorRT."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest
from support.engines import has_gpu

from edgereid import EdgeReidError
from edgereid_runtime.backends.cuda import Gpu, load_driver

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not has_gpu(), reason="needs an NVIDIA GPU")]


class RoundTrip:
    """Copies one pinned array to the device, and from there into another."""

    def __init__(self, gpu):
        self.gpu, self.stream = gpu, gpu.create_stream()
        self.sent, self.received = (gpu.allocate_pinned_array((8, 4096), np.float32) for _ in range(2))
        self.address = gpu.allocate_device_memory(self.sent.nbytes)

    def enqueue_upload_and_download(self):
        self.gpu.upload(self.sent, self.address, self.stream)
        self.gpu.download(self.address, self.received, self.stream)
        return True

    def assert_received_equals_sent(self, submit_copy):
        for seed in range(3):
            self.sent[:] = values = np.random.default_rng(seed).random(self.sent.shape, np.float32)
            submit_copy()
            self.gpu.synchronize(self.stream)
            np.testing.assert_array_equal(self.received, values)


@pytest.fixture
def gpu():
    with (device := Gpu(0)).make_current(), closing(device):
        yield device


@pytest.fixture
def round_trip_copier(gpu):
    return RoundTrip(gpu)


def test_graph_replays_new_values_after_concurrent_allocation_during_capture(gpu, round_trip_copier):
    def allocate():
        with gpu.make_current():
            gpu.allocate_device_memory(2**20)

    def enqueue():
        with ThreadPoolExecutor(1) as pool:
            pool.submit(allocate).result()
        return round_trip_copier.enqueue_upload_and_download()

    graph = gpu.capture_graph(enqueue, round_trip_copier.stream)
    assert graph is not None
    round_trip_copier.assert_received_equals_sent(lambda: gpu.launch_graph(graph, round_trip_copier.stream))


def test_failed_graph_capture_returns_none_and_leaves_stream_usable(gpu, round_trip_copier):
    def enqueue_and_wait():
        round_trip_copier.enqueue_upload_and_download()
        load_driver().cuStreamSynchronize(round_trip_copier.stream)  # invalidates the capture
        return True

    assert gpu.capture_graph(enqueue_and_wait, round_trip_copier.stream) is None
    round_trip_copier.assert_received_equals_sent(round_trip_copier.enqueue_upload_and_download)


def test_oversized_allocation_raises_and_leaves_stream_usable(gpu, round_trip_copier):
    with pytest.raises(EdgeReidError, match="out of memory"):
        gpu.allocate_device_memory(2**44)
    round_trip_copier.assert_received_equals_sent(round_trip_copier.enqueue_upload_and_download)


def test_close_frees_device_memory(gpu):
    def get_free_bytes():
        return load_driver().cuMemGetInfo()[1]

    free_bytes_before = get_free_bytes()
    gpu.allocate_device_memory(2**28)
    assert free_bytes_before - get_free_bytes() > 2**27
    gpu.close()
    assert free_bytes_before - get_free_bytes() < 2**24


def test_make_current_in_new_thread_allows_copies_and_pops_context_on_exit(gpu, round_trip_copier):
    def copy_and_get_context():
        with gpu.make_current():
            round_trip_copier.assert_received_equals_sent(round_trip_copier.enqueue_upload_and_download)
        return int(load_driver().cuCtxGetCurrent()[1])

    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(copy_and_get_context).result() == 0
