"""Whether work is being recorded for a CUDA graph instead of run."""

import torch


def is_captured(device: torch.device) -> bool:
    """A capture forbids waiting for the device, and reading or setting its generator."""
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()
