"""Moved to `cuda_graphs`."""

from harness.training.cuda_graphs import engine_can_capture as engine_can_capture
