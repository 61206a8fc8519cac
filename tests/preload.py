"""What the fork server imports once, for all the processes that tests start."""

import contextlib
import gc
import importlib
import os
import pkgutil
from pathlib import Path

ROOT = Path(__file__).parents[1]
# Whatever else a run, a page or an export would import on its way.
LIBRARIES = (
    *("torch._dynamo", "torch._inductor.compile_fx", "torch.utils.cpp_extension", "torch.export.pt2_archive._package"),
    *("deepspeed.runtime.engine", "deepspeed.module_inject.auto_ep_layer", "distutils.ccompiler"),
    *("PIL.Image", "PIL.TiffImagePlugin", "cv2", "timm", "scipy.optimize", "matplotlib.backends.backend_svg"),
    *("rich._emoji_codes", "typer.rich_utils", "pytest"),
)


def product():
    """Its modules, less the programs and the adapters, whose libraries few runs need."""
    for package in ("sharding", "harness", "launchers"):
        for module in pkgutil.walk_packages([str(ROOT / package)], f"{package}."):
            if not module.name.endswith(("main", "__main__", "adapter")):
                yield module.name


gc.disable()
os.environ.setdefault("DS_ACCELERATOR", "cpu")
for name in (*product(), *LIBRARIES):
    with contextlib.suppress(ImportError):  # the tests that need it will say so
        importlib.import_module(name)
gc.freeze()  # or each collection in a child would walk all of these modules, and copy their pages
gc.enable()
