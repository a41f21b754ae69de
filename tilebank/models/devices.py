"""Which devices this machine has, and what they can do."""

import torch

from tilebank.errors import InputError


def choose_device(name: str | torch.device | None = None, *, mps: bool = True) -> torch.device:
    """The device of that name, or the fastest kind here."""
    here = {"cuda": torch.cuda.is_available(), "mps": mps and torch.backends.mps.is_available(), "cpu": True}
    known = [kind for kind in here if here[kind]] + [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    name = known[0] if name in (None, "auto") else str(name)
    if name not in known:
        raise InputError(f"This machine has no device {name!r}. Choose from {', '.join(known)}.")
    return torch.device(name)


def has_onednn() -> bool:
    """Whether this CPU has oneDNN's x86 kernels."""
    return torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability().startswith("AVX")


def has_fast_bfloat16(device: torch.device) -> bool:
    """Whether a device computes bfloat16 in hardware."""
    if device.type == "cpu":
        # oneDNN may have been told not to use them.
        return torch.cpu._is_avx512_bf16_supported() and has_onednn() and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)


def free_memory(gpu: torch.device) -> float:
    """Bytes that this process could still take, counting what torch holds for reuse."""
    free, total = torch.cuda.mem_get_info(gpu)
    reusable = torch.cuda.memory_reserved(gpu) - torch.cuda.memory_allocated(gpu)
    return min(free + reusable, total * torch.cuda.get_per_process_memory_fraction(gpu.index))


def is_out_of_memory(error: BaseException) -> bool:
    phrases = ("out of memory", "can't allocate memory", "ALLOC_FAILED")
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or any(text in str(error) for text in phrases)
