"""Moved to `distributed`."""

from harness.training.distributed import Control as Control
