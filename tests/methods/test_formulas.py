"""Each method's own loss or correction, against a value worked out from its formula in plain Python or NumPy."""

import itertools
import math

import numpy as np
import pytest
import torch
from scipy.stats import multivariate_normal

from harness.config import load_config
from harness.methods import Batch, Stage, Task, TaskData
from harness.methods.compression import class_weights
from harness.methods.distillation import distillation, unit_mean
from harness.methods.lifecycle import expand, new_method, phases
from harness.methods.mcg import centroid_offsets, match_centroids
from harness.methods.podnet import cluster_centres, nca_loss, pooled, spatial_loss
from harness.models.convit import GatedPositionalBlock, TaskAttention
from harness.models.cosine import CosineClassifier
from harness.models.gaussians import GaussianNetwork, fit_gaussians, log_likelihood, mean_pairwise_kl
from harness.models.linear import align_weights
from sharding.randomness import derive

LABELS = np.array([0, 5, 3, 4, 4, 1])
ROWS = np.arange(6)


def softmax(values):
    exponentials = np.exp(values - values.max(-1, keepdims=True))
    return exponentials / exponentials.sum(-1, keepdims=True)


def ce(logits, labels):
    return -np.log(softmax(logits)[np.arange(len(labels)), labels]).mean()


def kd(logits, teacher):
    return -(softmax(teacher / 2) * np.log(softmax(logits[:, : teacher.shape[1]] / 2))).sum(1).mean()


def unit(rows):
    return rows / np.linalg.norm(rows, axis=-1, keepdims=True)


def array(tensor):
    return tensor.detach().double().numpy()


class ThirdTask:
    """A method in its third task of two classes, with random weights, in eval mode, and one batch."""

    def __init__(self, name, **overrides):
        self.method = new_method(load_config("demo", {"method": name, "model.width": 4} | overrides))
        for index in range(3):
            expand(self.method, Task(index, (0, 2, 4, 6)))
            for parameter in self.method.parameters():
                parameter.data += 0.1 * torch.randn_like(parameter)
        labels = np.repeat(np.arange(6), [2, 2, 2, 2, 9, 9])
        data = TaskData(np.arange(8, 26), np.arange(8), labels, 0, next_memory=np.arange(12))
        self.phases, self.model = phases(self.method, data), self.method.model
        self.images = torch.randn(6, 3, 28, 28)

    def stage(self, name):
        return next(phase for phase in self.phases if isinstance(phase, Stage) and phase.name == name)

    def losses(self, name):
        """The weighted sum, and the named means."""
        stage = self.stage(name)
        self.batch = batch = Batch(self.images, 1, 4, [LABELS], derive(0, ROWS), 0, teacher=stage.teacher)
        batch.frozen = torch.cat([part(self.images) for part in stage.frozen], 1) if stage.frozen else None
        named = {key: value.mean().item() for key, value in stage.losses(batch).items()}
        settings = self.method.settings
        return sum(stage.weights.get(k, getattr(settings, f"{k}_weight", 1)) * v for k, v in named.items()), named

    def of(self, module):
        return array(module(self.images))


def test_finetune_trains_only_the_new_logits():
    task = ThirdTask("finetune")
    batch = Batch(task.images[:2], 1, 4, [np.array([5, 4])], derive(0, ROWS[:2]), 0)
    assert task.method.losses(batch)["ce"].mean().item() == pytest.approx(ce(task.of(task.model)[:2, 4:], [1, 0]))


def test_joint_trains_on_every_image_so_far():
    task = ThirdTask("joint")
    data = TaskData(np.array([4, 5]), ROWS[:0], LABELS, 0, past=[np.array([0, 1]), np.array([2, 3])])
    assert sorted(next(phases(task.method, data)).samples) == list(ROWS)


def test_the_log_gets_the_old_features_share_of_cfcs_denominator():
    task = ThirdTask("der-contrastive", **{"method.ce_views": 1})
    task.losses("train")
    features, projector = task.model.features(task.images), task.method.heads["projector"]
    new, old = unit(array(projector(features[:, 64:]))), features[LABELS < 4, :64].reshape(-1, 32)
    of_new, of_old = np.exp(new @ new.T / 0.1), np.exp(new @ unit(array(projector(old))).T / 0.1).sum(1)
    shares = of_old / (of_new.sum(1) - of_new.diagonal() + of_old)
    assert task.batch.logged["cfc_old_share"].item() == pytest.approx(shares[LABELS >= 4].mean(), rel=1e-4)


@pytest.mark.parametrize(("name", "loss", "level"), [("ucir", "ce", math.log(6)), ("dytox", "bce", math.log(2))])
def test_fixed_old_outputs_are_compared_with_a_guess_that_knows_no_frequencies(name, loss, level):
    task = ThirdTask(name)
    task.losses("train")
    assert task.batch.chance[loss] == pytest.approx(level)


def test_seeds_features_may_be_negative():
    task = ThirdTask("seed")
    assert task.model.features(task.images).min() < 0
    released = ThirdTask("seed", **{"method.last_relus": True})
    assert released.model.features(task.images).min() >= 0


def test_der_adds_an_auxiliary_loss_and_then_scales_each_extractor():
    task = ThirdTask("der", **{"method.feature_adjustment": True})
    features, weight = task.of(task.model.features), array(task.model.classifier.weight)
    auxiliary = features[:, 64:] @ array(task.method.heads["aux"].weight).T
    assert task.losses("train")[0] == pytest.approx(ce(features @ weight.T, LABELS) + ce(auxiliary, [0, 2, 0, 1, 1, 0]))
    total, alpha = task.losses("balance")[0], array(task.model.alpha).repeat(32)
    assert total == pytest.approx(ce(features * alpha @ array(task.model.classifier.weight).T / 8, LABELS))


@pytest.mark.parametrize(("name", "shares"), [("icarl", (1, 1)), ("wa", (1 / 3, 2 / 3)), ("bic", (1 / 3, 2 / 3))])
def test_distillation_is_weighted_by_the_share_of_old_classes(name, shares):
    task = ThirdTask(name)
    logits, teacher = array(task.model.classifier(task.model.features(task.images))), task.of(task.method.teacher)
    assert task.losses("train")[0] == pytest.approx(shares[0] * ce(logits, LABELS) + shares[1] * kd(logits, teacher))


def test_icarl_predicts_the_nearest_unit_mean():
    task, exemplars = ThirdTask("icarl"), torch.randn(6, 5, 32)
    task.model.means.copy_(torch.stack([unit_mean(rows) for rows in exemplars]))
    features, means = torch.randn(50, 32), unit(unit(array(exemplars)).mean(1))
    distances = np.linalg.norm(unit(array(features))[:, None] - means, axis=2)
    assert task.model.classify(features).argmax(1).tolist() == distances.argmin(1).tolist()


def test_weight_aligning_scales_the_new_rows():
    weight = torch.tensor([[3.0, 4.0], [0.0, 1.0], [6.0, 8.0], [2.0, 0.0]])
    align_weights(weight, 2)  # mean norms of 3 and 6
    assert weight.tolist() == [[3, 4], [0, 1], [3, 4], [1, 0]]


def test_bic_fits_the_newest_pair_on_images_that_the_first_stage_left_out():
    task = ThirdTask("bic")
    trained, pairs = task.stage("train").samples, np.array([array(pair) for pair in task.method.head.corrections])
    raw = array(task.method.head.linear(task.model.features(task.images)))
    assert task.losses("correct")[0] == pytest.approx(ce(raw * pairs[:, 0].repeat(2) + pairs[:, 1].repeat(2), LABELS))
    correct = ThirdTask("bic").stage("correct")
    assert (len(correct.samples), len(trained), len({*trained, *correct.samples})) == (6, 20, 26)


def test_ucir_has_a_direction_loss_and_a_margin_for_old_classes():
    task = ThirdTask("ucir")
    features, head = unit(task.of(task.model.features)), task.method.head
    cosines = features @ unit(array(torch.cat(list(head.weights)))[:, 0]).T
    direction = 1 - (features * unit(task.of(task.method.teacher))).sum(1).mean()
    margin = np.mean([max(0, 0.5 - cosines[row, LABELS[row]] + cosines[row, k]) for row in (0, 2, 5) for k in (4, 5)])
    expected = ce(head.scale.item() * cosines, LABELS) + 5 * math.sqrt(2) * direction + margin
    assert task.losses("train")[0] == pytest.approx(expected, rel=1e-5)
    assert features.min() < 0


def test_podnets_losses_and_proxies():
    expected = 1 + math.log(1 + math.exp(0) + math.exp(-3))  # q = (0, -1, -3), class 1
    assert nca_loss(torch.tensor([[2.0, 1.0, -1.0]]), torch.tensor([1])).item() == pytest.approx(expected)
    maps = torch.tensor([[[[1.0, 2.0], [0.0, 1.0]]]]), torch.ones(1, 1, 2, 2)
    distance = np.linalg.norm(unit(np.array([5.0, 1, 1, 5])) - 0.5)
    assert spatial_loss([pooled(maps[0])] * 2, [pooled(maps[1]), pooled(maps[0])]).item() == pytest.approx(distance / 2)

    head = CosineClassifier(2, proxies=2)
    head.add_task(1)
    head.weights[0].data = torch.eye(2)[None]
    assert head(torch.tensor([[3.0, 0.0]])).item() == pytest.approx(-2 / (1 + math.exp(2)))  # scores 0 and -2
    centres = cluster_centres(torch.eye(10).repeat(3, 1) * 2)
    assert sorted(centres.argmax(1).tolist()) == list(range(10))


def test_foster_boosts_with_class_weights_and_compresses_with_others():
    def weights(beta):
        raw = np.array([(1 - beta) / (1 - beta**count) for count in (2, 2, 2, 2, 9, 9)])
        return raw * 6 / raw.sum()

    task = ThirdTask("foster")
    method, logits, features = task.method, task.of(task.model), task.model.features(task.images)
    old, new = array(method.old_classifier(features[:, :32])), array(method.new_classifier(features[:, 32:]))
    assert task.losses("train")[0] == pytest.approx(
        ce(logits / weights(0.96), LABELS) + ce(new, LABELS) + kd(logits, old)
    )
    targets = softmax(logits / 2) * weights(0.97)
    expected = -(targets / targets.sum(1, keepdims=True) * np.log(softmax(task.of(method.student) / 2))).sum(1).mean()
    assert task.losses("compress")[0] == pytest.approx(expected, rel=1e-5)
    assert class_weights(np.array([1, 1]), 0).tolist() == [1, 1]
    assert distillation(torch.zeros(1, 3), torch.zeros(1, 2)).item() == pytest.approx(math.log(2))


def test_beef_trains_on_prototypes_and_fuses_them_into_the_classifier():
    task = ThirdTask("beef")
    method, targets = task.method, [0, 3, 1, 2, 2, 0]
    outputs, before = array(method.head(task.model.newest(task.images))), task.of(task.model)
    method.sample = lambda batch: task.images
    masked = np.where(np.arange(10) < 4, 0, outputs)  # all four of its own outputs are some row's target
    expected = ce(outputs[:, :4] / [1.7, 1.7, 1, 1], targets) + 0.01 * ce(masked, LABELS + 4)
    assert task.losses("train")[0] == pytest.approx(expected, rel=1e-5)

    alpha, beta = array(method.fusion)
    fused = before + np.hstack([((1 + alpha) * outputs[:, :2] + beta).repeat(2, axis=1), outputs[:, 2:4]])
    assert task.losses("fuse")[0] == pytest.approx(ce(fused, LABELS), rel=1e-5)
    list(task.phases)
    assert task.of(task.model) == pytest.approx(fused, abs=1e-4)


def test_beefs_sampler_descends_the_log_of_the_forward_mass(monkeypatch):
    monkeypatch.setattr("harness.methods.beef.SAMPLER_NOISE", 0)
    task = ThirdTask("beef")
    images = task.images.rot90(2, (2, 3))
    for _ in range(3):
        images = images.detach().requires_grad_()
        task.method.head(task.model.newest(images)).softmax(1)[:, 4:].sum().log().backward()
        images = images - 0.01 * images.grad
    found = task.method.sample(Batch(task.images, 1, 4, [LABELS], derive(0, ROWS), 0))
    start = task.images.rot90(2, (2, 3))
    torch.testing.assert_close(found - start, images.detach() - start, atol=5e-7, rtol=1e-2)
    assert (found - start).abs().max() > 2e-6


def test_seeds_gaussians_choice_and_vote():
    random = np.random.RandomState(0)
    classes = [random.randn(40, 3) @ random.randn(3, 3) + random.randn(3) for _ in range(3)]
    fitted = torch.stack([fit_gaussians(torch.tensor(rows)[:, None], 0.1)[0] for rows in classes])
    covariances = [0.9 * np.cov(rows.T) + 0.1 * np.eye(3) for rows in classes]
    means, points = [rows.mean(0) for rows in classes], random.randn(4, 3)
    densities = np.stack([multivariate_normal(m, c).logpdf(points) for m, c in zip(means, covariances, strict=True)], 1)
    assert array(log_likelihood(torch.tensor(points).float(), fitted)) == pytest.approx(densities, rel=1e-4)

    def divergence(p, q):
        inverse, shift = np.linalg.inv(covariances[q]), means[q] - means[p]
        volume = np.log(np.linalg.det(covariances[q]) / np.linalg.det(covariances[p]))
        return (np.trace(inverse @ covariances[p]) + shift @ inverse @ shift - 3 + volume) / 2

    pairs = itertools.permutations(range(3), 2)
    assert mean_pairwise_kl(fitted) == pytest.approx(np.mean([divergence(*pair) for pair in pairs]), rel=1e-4)

    network = GaussianNetwork(torch.nn.Identity(), 3)
    network.tasks, network.gaussians = 2, [fitted[:1, None], fitted[1:, None].repeat(1, 2, 1, 1)].__getitem__
    expected = softmax(densities / 3)
    expected[:, 1:] = (expected[:, 1:] + softmax(densities[:, 1:] / 3)) / 2  # the second expert knows two classes
    assert array(network.classify(torch.tensor(points).float().repeat(1, 2)).exp()) == pytest.approx(expected, abs=1e-4)


def test_shrinkage_does_not_hand_a_broad_class_to_a_tight_one():
    # As after training on a few classes, only two of the 64 directions vary.
    rows = torch.nn.functional.pad(torch.randn(200, 2, generator=torch.Generator().manual_seed(0)), (0, 62))
    tight, broad = rows / 2, rows + 4 * torch.eye(64)[0]
    fitted = torch.cat([fit_gaussians(features[:, None], 0.1) for features in (tight, broad)])
    for label, features in enumerate((tight, broad)):
        assert (log_likelihood(features, fitted).argmax(1) == label).float().mean() > 0.95


def test_seed_retunes_under_its_old_features():
    task = ThirdTask("seed")
    stage = task.stage("retune")
    batch = Batch(task.images[:2], 1, 4, [np.array([5, 4])], derive(0, ROWS[:2]), 0, teacher=stage.teacher)
    drift = ((task.of(task.model.experts[1]) - task.of(task.method.teacher))[:2] ** 2).mean()
    assert stage.losses(batch)["mse"].mean().item() == pytest.approx(drift, rel=1e-5)
    assert (stage.weights, stage.fixed_statistics) == (pytest.approx({"ce": 0.01, "mse": 0.99}), True)


@pytest.mark.parametrize("mixup", [False, True])
def test_dytox_averages_its_losses_over_classes(monkeypatch, mixup):
    def bce(logits, targets):
        return (np.logaddexp(0, logits) - logits * targets).mean()

    monkeypatch.setattr("harness.models.convit._dropped", lambda branch, *_: branch)
    task = ThirdTask("dytox", **{"method.mixup": mixup})
    total, method, targets = task.losses("train")[0], task.method, np.eye(6)[LABELS]
    if mixup:
        share = method.mixing(task.batch)
        task.images = share * task.images + (1 - share) * task.images.flip(0)
        targets = 0.9 * (share * targets + (1 - share) * targets[::-1]) + 0.1 / 6
    logits, teacher = task.of(task.model), softmax(task.of(method.teacher))
    divergence = array(method.heads["aux"](task.model.features(task.images)[:, 48:]))
    kl = (teacher * np.log(teacher / softmax(logits[:, :4]))).mean()
    auxiliary = bce(divergence, np.hstack([targets[:, :4].sum(1, keepdims=True), targets[:, 4:]]))
    assert total == pytest.approx(bce(logits, targets) / 3 + 2 * kl / 3 + 0.1 * auxiliary, rel=1e-5)


def test_gated_positional_attention_equals_its_definition():
    block, x = GatedPositionalBlock(24, 12, side=3, drop_path=0), torch.randn(1, 9, 24)
    assert block.position.weight[5].tolist() == [0, 2, -1]  # head a + 3b with a = 2, b = 1
    block.gate.data.normal_()
    query, key, value = array(block.qkv(x))[0].reshape(9, 3, 12, 2).transpose(1, 2, 0, 3)
    offsets = np.array([[(k % 3 - q % 3, k // 3 - q // 3) for k in range(9)] for q in range(9)])
    offsets = np.dstack([offsets, (offsets**2).sum(2)])
    heads = []
    for head, gate in enumerate(array(block.gate.sigmoid())):
        mixed = (1 - gate) * softmax(query[head] @ key[head].T / math.sqrt(2))
        mixed += gate * softmax(offsets @ array(block.position.weight)[head])
        heads.append(mixed / mixed.sum(1, keepdims=True) @ value[head])
    assert array(block.attend(x))[0] == pytest.approx(np.hstack(heads) @ array(block.out.weight).T, abs=1e-5)


def test_all_task_tokens_at_once_equal_each_alone():
    attention, tokens, patches = TaskAttention(8, 2), torch.randn(3, 8), torch.randn(4, 5, 8)
    alone = torch.cat([attention(token[None], patches) for token in tokens], dim=1)
    torch.testing.assert_close(attention(tokens, patches), alone)


def test_mcg_matches_within_tasks_and_weighs_by_the_gate():
    scores = np.array([[5.0, 4, 9, 9], [5, 0, 9, 9], [9, 9, 0, 0], [9, 9, 2, 1]])
    assert match_centroids(scores, np.array([True, True, False, True]), (0, 2, 4))[[0, 1, 3]].tolist() == [1, 0, 2]
    assert np.exp(centroid_offsets(np.array([2, 2, 6]), [2, 1])) == pytest.approx([0.25, 0.25, 0.75], abs=1e-4)

    task = ThirdTask("mcg")
    named, model = task.losses("gate")[1], task.model
    features, gate = task.of(model.features), task.of(model.gate)
    experts = np.hstack([features[:, 32 * j : 32 * j + 32] @ array(h.weight).T for j, h in enumerate(model.classifier)])
    assert task.of(model) == pytest.approx(experts * softmax(gate.reshape(6, 3, 2).max(2) / 12).repeat(2, 1), abs=1e-5)

    shares = np.array([2, 2, 2, 2, 9, 9]) / 26
    imitation = softmax(array(task.method.class_map(model.gate(task.images))) + np.log(shares + 1e-5))
    assert named["kl"] == pytest.approx(
        (softmax(experts) * np.log(softmax(experts) / imitation)).sum(1).mean(), rel=1e-4
    )
    matchings = [np.array([*a, *b, *c]) for a in ([0, 1], [1, 0]) for b in ([2, 3], [3, 2]) for c in ([4, 5], [5, 4])]
    best = max(matchings, key=lambda centroid: sum(gate[c == LABELS, centroid[c]].mean() for c in set(LABELS)))
    assert named["centroid"] == pytest.approx(ce(gate + np.log(2 * shares + 1e-5), best[LABELS]), rel=1e-4)
