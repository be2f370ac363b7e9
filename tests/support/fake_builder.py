"""A test double for TensorRT's builder. Its engines are the ONNX files themselves."""

from pathlib import Path
from types import SimpleNamespace


class IProgressMonitor:
    pass


class OnnxParser:
    num_errors = 0

    def __init__(self, network, logger):
        self._network = network

    def parse_from_file(self, model):
        self._network.model = Path(model).read_bytes()
        return True


class IOptimizationProfile:
    def __init__(self):
        self._max_shapes = {}

    def set_shape(self, input, min, opt, max):
        assert all(low <= optimal <= high for low, optimal, high in zip(min, opt, max, strict=True))
        self._max_shapes[input] = max


class ITimingCache:
    def serialize(self):
        return b"timings"


class IBuilderConfig:
    __slots__ = ("_flags", "_profile", "_timings", "profiling_verbosity", "progress_monitor")

    def __init__(self):
        self._flags = {"tf32"}

    def set_memory_pool_limit(self, pool, pool_size):
        assert pool_size > 0

    def set_flag(self, flag):
        self._flags.add(flag)

    def clear_flag(self, flag):
        self._flags.discard(flag)

    def add_optimization_profile(self, profile):
        self._profile = profile
        return 0

    def create_timing_cache(self, serialized_timing_cache):
        return ITimingCache()

    def set_timing_cache(self, cache, ignore_mismatch):
        self._timings = cache
        return True

    def get_timing_cache(self):
        return self._timings


class Builder:
    def __init__(self, fake):
        self._fake = fake

    def create_network(self, flags):
        assert flags == 1 << 1, "not strongly typed"
        return SimpleNamespace()

    def create_builder_config(self):
        return IBuilderConfig()

    def create_optimization_profile(self):
        return IOptimizationProfile()

    def build_serialized_network(self, network, config):
        config.progress_monitor.phase_start("Building", None, 1)
        config.progress_monitor.phase_finish("Building")
        self._fake.max_batch, self._fake.builder_flags = config._profile._max_shapes["frames"][0], config._flags
        return network.model


def get_builder_attributes(fake):
    """Returns the attributes that a TensorRT module needs for building, beyond its runtime classes."""
    return {
        "Builder": lambda logger: Builder(fake),
        "OnnxParser": OnnxParser,
        "IProgressMonitor": IProgressMonitor,
        "NetworkDefinitionCreationFlag": SimpleNamespace(STRONGLY_TYPED=1),
        "MemoryPoolType": SimpleNamespace(WORKSPACE="workspace"),
        "ProfilingVerbosity": SimpleNamespace(DETAILED="detailed"),
        "BuilderFlag": SimpleNamespace(TF32="tf32", REQUIRE_USER_ALLOCATION="user allocation"),
    }
