"""Global BatchNorm equals PyTorch's on the whole batch: for subclasses, on the fused kernels, and on tiny batches."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from harness.config import load_config
from harness.training.distributed import start_runtime
from sharding.batchnorm import adapted_batch_norm
from sharding.collectives import all_sum, rank
from tests.gpu.support import counted_launches, on_gpus, waits_refused
from tests.support import logged, on_ranks, run_tiny


class ThenReLU(nn.BatchNorm2d):
    def forward(self, x):
        return super().forward(x).relu()


class CallsTheFunction(nn.BatchNorm2d):
    """As timm's layers do, it never calls its parent's `forward`."""

    def forward(self, x):
        statistics = self.running_mean, self.running_var
        return F.batch_norm(x, *statistics, self.weight, self.bias, self.training, self.momentum, self.eps).tanh()


def with_subclasses():
    first, second, third = nn.Conv2d(3, 8, 3, 2), nn.Conv2d(8, 8, 3, 2), nn.Conv2d(8, 8, 1)
    return nn.Sequential(first, ThenReLU(8), second, CallsTheFunction(8), third, nn.SyncBatchNorm(8))


def effects(layer, x, weights):
    x = x.clone().requires_grad_()
    output = layer(x)
    gradients = torch.autograd.grad((output * weights).sum(), [x, *layer.parameters()])
    return output.detach(), gradients[0], list(gradients[1:]), list(layer.buffers())


def compare_with_the_whole_batch(device):
    device = start_runtime(load_config("demo", {"engine.device": device})).device
    torch.manual_seed(0)
    layers = [nn.BatchNorm2d(3), ThenReLU(3), CallsTheFunction(3), nn.BatchNorm2d(3, affine=False, momentum=None)]
    layers.append(nn.BatchNorm2d(3, track_running_stats=False))
    for counts in [(3, 2), (3, 0), (0, 3), (1, 1)]:
        for whole in copy.deepcopy(layers):
            for parameter in whole.parameters():
                parameter.data.uniform_(0.5, 2)
            x, weights = (3 + torch.randn(2, sum(counts), 3, 2, 2)).to(device)
            own, rows = copy.deepcopy(whole).to(device), slice(sum(counts[: rank()]), sum(counts[: rank() + 1]))
            output, grad_x, grads, buffers = effects(whole.to(device), x, weights)
            with adapted_batch_norm(own, across_ranks=True):
                found = effects(own, x[rows], weights[rows])
            found = *found[:2], [all_sum(grad) for grad in found[2]], found[3]
            torch.testing.assert_close(found, (output[rows], grad_x[rows], grads, buffers), atol=1e-4, rtol=1e-4)

    # One value in the whole batch: it normalises to the bias, and its variance counts as 0.
    layer, x = nn.BatchNorm2d(3).to(device), torch.full((1 - rank(), 3, 1, 1), 5.0, device=device)
    with adapted_batch_norm(layer, across_ranks=True):
        assert not layer(x).any()
    assert (layer.running_mean.tolist(), layer.running_var.tolist()) == ([0.5] * 3, [pytest.approx(0.9)] * 3)


def test_two_cpu_ranks_equal_the_whole_batch():
    on_ranks(2, compare_with_the_whole_batch, "cpu")


@pytest.mark.cuda
@pytest.mark.system
def test_two_gpus_equal_the_whole_batch():
    on_gpus(2, compare_with_the_whole_batch, "cuda")


@pytest.mark.cuda
def test_a_layer_on_gpus_takes_few_launches_and_no_wait(record_property):
    def launches():
        device = start_runtime(load_config("demo")).device
        layer, x = nn.BatchNorm2d(8).to(device), torch.ones(4, 8, 2, 2, device=device, requires_grad=True)
        with adapted_batch_norm(layer, True), waits_refused(), counted_launches() as counted:
            torch.autograd.grad(layer(x), x, x.detach())
        return counted

    counted = on_gpus(2, launches)[0]
    record_property("launches", counted.total())
    assert counted["batch_norm_elemt"] == counted["batch_norm_backward_elemt"] == 1
    assert counted.total() <= 14, counted


ONE_TASK = {"protocol.classes": 2, "train.epochs": 1, "data.test_per_class": 2}


def test_a_backbone_with_subclasses_has_the_same_losses_on_two_ranks(tmp_path):
    for ranks in (1, 2):
        run_tiny(tmp_path / str(ranks), ONE_TASK | {"model.backbone": f"{__file__}:with_subclasses"}, ranks)
    assert logged(tmp_path / "2") == [pytest.approx(line, abs=1e-4) for line in logged(tmp_path / "1")]


def test_a_last_batch_of_one_image_on_a_one_pixel_map_is_the_same_on_any_ranks(tmp_path):
    settings = ONE_TASK | {"method": "replay", "model.stem": "imagenet", "train.batch_size": 21}
    for ranks in (1, 3):
        run_tiny(tmp_path / str(ranks), settings, ranks)
    assert len(logged(tmp_path / "1")) == 2
    assert logged(tmp_path / "3") == [pytest.approx(line, abs=1e-4) for line in logged(tmp_path / "1")]
    assert run_tiny(tmp_path / "own", settings | {"model.batch_norm": "per-rank"}, 2)["status"] == "complete"
