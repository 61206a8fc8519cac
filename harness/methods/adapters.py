"""What the methods that train an adapter have in common."""

from typing import Annotated

import numpy as np
from pydantic import Field
from torch import Tensor

from harness.config import Config
from harness.methods import Batch, MethodSettings
from harness.models.cosine import CosineClassifier
from harness.models.fixed import FixedNetwork
from harness.models.tuned import Adapted, require_vit


class AdapterSettings(MethodSettings):
    rank: Annotated[int, Field(ge=1, le=1024)] = 64
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0.1


def add_adapter(model: FixedNetwork, config: Config, settings: AdapterSettings, classes: int) -> CosineClassifier:
    """Returns the head that it trains with, which is then thrown away."""
    require_vit(model.backbone, config.model.backbone)
    model.adapted.append(Adapted(model.backbone, settings.rank, settings.dropout))
    head = CosineClassifier(model.dim, proxies=1)
    head.add_task(classes)
    return head


def newest_features(model: FixedNetwork, batch: Batch) -> Tensor:
    return model.adapted[-1](batch.images, batch.tensor(batch.keys.view(np.int64)))


def new_class_loss(batch: Batch, logits: Tensor) -> Tensor:
    return batch.cross_entropy(logits, batch.labels[: len(logits)] - batch.old_classes)
