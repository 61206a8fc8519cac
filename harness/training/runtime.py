"""Moved to `distributed`."""

from harness.training.distributed import DTYPES as DTYPES
from harness.training.distributed import Runtime as Runtime
from harness.training.distributed import start_runtime as start_runtime
