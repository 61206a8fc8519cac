"""A run's own copy of its pretrained backbone, with which it continues and loads where there is no Hub."""

from pathlib import Path
from typing import Any

from harness.config import Config
from harness.config.hub import is_pretrained
from harness.config.pretrained import BACKBONE, source_of
from harness.models.backbones import build_extractor
from harness.storage.checkpoints import Checkpoints


def backbone_summary(config: Config) -> dict[str, Any] | None:
    """Its name, revision and hash. This fetches the weights, unless they are at hand."""
    return source_of(config.model).summary() if is_pretrained(config.model.backbone) else None


def store_backbone(folder: Path, config: Config) -> None:
    """Save the backbone among the checkpoints. A method that freezes it as it is shares that file."""
    if is_pretrained(config.model.backbone) and not (source := source_of(config.model)).stored:
        file = Checkpoints(folder / "checkpoints").write_frozen(build_extractor(config))
        BACKBONE.write(folder, source.summary() | {"architecture": source.architecture, "file": file})
