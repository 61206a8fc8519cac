"""DyTox's network for `cifar100-mini`, with one task token, as a backbone for another method.

`replay` on it is the control that tells DyTox's network from its method. docs/results.md has the command.
"""

from torch import Tensor, nn

from harness.models.convit import TokenNetwork


class OneToken(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.network = TokenNetwork(32, 8, 96, 4, 2)
        self.network.add_task(1)
        self.norm = nn.LayerNorm(self.network.dim)  # as in a task's head, whose place the method's classifier takes
        del self.network.classifiers[0]

    def forward(self, images: Tensor) -> Tensor:
        return self.norm(self.network.features(images))
