"""Selects the training device and autocast dtype, and joins torchrun's process group."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from datetime import timedelta

import torch
from torch import Tensor, distributed

from edgereid.training.allocator import retain_freed_memory


@dataclass(frozen=True)
class Hardware:
    """This process's device, and its rank in distributed training."""

    device: torch.device
    rank: int = 0
    world_size: int = 1

    @property
    def is_main_process(self) -> bool:
        """Whether this is rank 0, the only process that writes files and logs."""
        return self.rank == 0

    @property
    def autocast_dtype(self) -> torch.dtype | None:
        """The dtype for mixed precision: bf16 where it is native, else FP16 on a GPU and None on a CPU."""
        if self.device.type == "cuda":
            return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
        capabilities = torch.cpu.get_capabilities()
        return torch.bfloat16 if capabilities.get("avx512_bf16") or capabilities.get("amx_bf16") else None

    @property
    def loader_worker_count(self) -> int:
        """The number of DataLoader workers. CPU training uses none, since the model needs all cores."""
        return min(8, (os.cpu_count() or 1) // 2) if self.device.type == "cuda" else 0

    def all_reduce_mean(self, values: Tensor) -> Tensor:
        """Returns the mean over all processes, so that all see the same result. May modify `values` in place."""
        if self.world_size > 1:
            distributed.all_reduce(values)
        return values / self.world_size


@contextmanager
def initialize_hardware() -> Iterator[Hardware]:
    """Selects a GPU if available, else the CPU. Under torchrun, the process group exists for the `with` block."""
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0")))
        torch.cuda.set_device(device)
    with retain_freed_memory() if device.type == "cpu" else nullcontext():
        if int(os.environ.get("WORLD_SIZE", "1")) == 1:
            yield Hardware(device)
            return
        # The timeout is long because the other ranks wait while rank 0 evaluates.
        distributed.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=timedelta(hours=2))
        try:
            yield Hardware(device, distributed.get_rank(), distributed.get_world_size())
        finally:
            distributed.destroy_process_group()
