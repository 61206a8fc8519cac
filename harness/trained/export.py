"""A run's model as one `torch.export` file, which needs only PyTorch to load."""

import io
import json
from pathlib import Path
from typing import Any

import torch

from harness.config import Config
from harness.errors import RunError
from harness.storage.outputs import MODEL_DESCRIPTION, check_outputs, write_output
from harness.trained.loading import load_method, trained_range
from sharding.dataset import ValueRange
from sharding.errors import InputError

FORMAT = 1


def _preprocessing(config: Config, value_range: ValueRange | None) -> dict[str, Any]:
    crop, share, size = config.augment.test_crop, config.augment.test_share, config.data.image_size
    cut = {
        "whole": "Keep the whole image.",
        "squash": f"Cut out the central {share} of the height and of the width.",
        "centre": f"Cut out a central square whose side is {share} of the shorter side.",
    }[crop]
    to_rgb = "Convert to RGB."
    if "dropped-alpha" not in config.kept_rules:
        to_rgb += " Lay a transparent image on white, or on black if its ink is light."
    found: dict[str, Any] = {
        "size": size,
        "crop": crop,
        "crop_fraction": 1.0 if crop == "whole" else share,
        "mean": config.augment.mean,
        "std": config.augment.std,
        "steps": [
            to_rgb,
            cut,
            f"Resize to {size} by {size} pixels, {config.augment.interpolation} with antialiasing.",
            "Divide by 255, subtract mean and divide by std.",
            f"Stack as float32 [batch, 3, {size}, {size}].",
        ],
    }
    if value_range:
        low, high = found["value_range"] = list(value_range)
        found["steps"].insert(
            0, f"With more than 8 bits, scale values from {low:g} to {high:g} onto 0 to 255, and clip."
        )
    return found


def export_model(
    folder: Path | str,
    out: Path | None = None,
    task: int | None = None,
    overwrite: bool = False,
    trust_code: bool = False,
) -> Path:
    """Export the model after `task` (from 0), or after the latest one. It computes what `load_model`'s does.

    The class names and preprocessing are inside the file, and again beside it with the suffix `.pt2.json`.
    """
    folder = Path(folder).expanduser()
    default_name = "model.pt2" if task is None else f"model-task{task}.pt2"
    out = folder / default_name if out is None else Path(out).expanduser()
    if out.suffix != ".pt2" or out.is_dir():
        raise InputError(f"The model is one file, so --out should be a file name that ends in .pt2, not {out}.")
    beside = out.with_suffix(".pt2.json")
    check_outputs([out, beside], overwrite)
    method, _ = load_method(folder, task, trust_code)
    model, config = method.model.requires_grad_(False).eval(), method.config
    description = {
        "format": FORMAT,
        "method": config.method.name.rpartition("/")[2],
        "task": method.task.index,
        "class_names": model.class_names,
        "preprocessing": _preprocessing(config, trained_range(folder)),
        "torch": str(torch.__version__),
    }
    example = torch.zeros(2, 3, config.data.image_size, config.data.image_size)
    try:
        program = torch.export.export(model, (example,), dynamic_shapes=({0: torch.export.Dim("batch")},))
    except Exception as error:
        raise RunError(
            f"torch.export cannot trace this network for every batch size; harness.load_model still loads it. "
            f"Write x.shape[0] for len(x), and do not branch on a tensor's values. PyTorch says: {error}"
        ) from None
    content = io.BytesIO()
    torch.export.save(program, content, extra_files={MODEL_DESCRIPTION: json.dumps(description)})
    write_output(out, content.getvalue(), overwrite)
    write_output(beside, (json.dumps(description, indent=1) + "\n").encode(), overwrite)
    return out
