"""What the fork server imports once, for all the processes that tests start."""

import importlib
import os

os.environ["DS_ACCELERATOR"] = "cpu"
for name in (
    "harness.api",
    "deepspeed.runtime.engine",
    "torch._dynamo",
    "PIL.Image",
    "scipy.optimize",
    "launchers.cli",
    "cv2",
    "pytest",
):
    importlib.import_module(name)
for name in ("harness.report", "matplotlib.backends.backend_svg"):  # every run ends by writing its page
    importlib.import_module(name)
