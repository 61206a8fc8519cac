"""FeCAM, FeTrIL, ACIL and PASS against their formulas, worked out in NumPy."""

import numpy as np
import pytest
import torch

from harness.config import load_config
from harness.methods import Batch, Task
from harness.methods.lifecycle import expand, new_method
from sharding.randomness import derive
from tests.methods.test_formulas import ROWS, ThirdTask, array, ce, softmax, unit
from tests.pretrained.material import without_hub

BOUNDS = (0, 2, 4, 6)
LABELS = np.tile(np.arange(6), 12)[3:]  # the classes are mixed, and differ in size


def fitted(name, signed=False, labels=LABELS, **keys):
    """The method after three tasks on random features, those features, and some to test on."""
    overrides = {"method": name, "model.width": 2} | {f"method.{key}": value for key, value in keys.items()}
    method, random = new_method(load_config("demo", overrides | without_hub(name))), np.random.RandomState(0)
    dim = method.model.dim
    features = 4 * random.randn(len(labels), dim) + 4 * random.randn(6, dim)[labels]
    queries = 6 * random.randn(5, dim)
    features, queries = (rows if signed else np.abs(rows) for rows in (features, queries))
    for index in range(3):
        expand(method, Task(index, BOUNDS))
        own, key = labels // 2 == index, {} if name == "fecam-pilot" else {"key": index}
        with torch.no_grad():
            method.fit(torch.tensor(features[own]).float(), torch.tensor(labels[own]), **key)
    return method, features, queries


def scores(method, queries):
    return array(method.model.classify(torch.tensor(queries).float()))


def distances(queries, mean, matrix):
    gaps = unit(queries) - mean / np.linalg.norm(mean)
    return np.einsum("ni,ij,nj->n", gaps, np.linalg.pinv(matrix, 1e-9), gaps)


def test_fecam_shrinks_twice_and_measures_between_roots_of_unit_length():
    method, features, queries = fitted("fecam", diagonal=0.3, off_diagonal=2)
    on_diagonal = np.eye(features.shape[1], dtype=bool)
    for label in range(6):
        rows = features[label == LABELS]
        matrix = np.cov(np.sqrt(rows).T)
        for _ in range(2):
            matrix = matrix + np.where(on_diagonal, 0.3 * matrix[on_diagonal].mean(), 2 * matrix[~on_diagonal].mean())
        matrix /= np.sqrt(np.outer(np.diag(matrix), np.diag(matrix)))
        expected = distances(np.sqrt(queries), np.sqrt(rows.mean(0)), matrix)
        np.testing.assert_allclose(-scores(method, queries)[:, label], expected, rtol=1e-4)


def test_fecam_takes_negative_features_and_classes_of_one_image():
    method, features, queries = fitted("fecam", signed=True, labels=np.arange(6))
    queries_root, features_root = (unit(np.sign(rows) * np.sqrt(np.abs(rows))) for rows in (queries, features))
    np.testing.assert_allclose(scores(method, queries), 2 * queries_root @ features_root.T - 2, rtol=1e-4)


def test_pilots_fecam_correlates_the_rows_of_the_shrunk_covariance():
    method, features, queries = fitted("fecam-pilot", signed=True)
    for label in range(6):
        rows = features[label == LABELS]
        matrix = np.corrcoef(np.cov(rows.T) + 100 * np.eye(rows.shape[1]))
        expected = distances(queries, rows.mean(0), matrix)
        np.testing.assert_allclose(-scores(method, queries)[:, label], expected, rtol=1e-4)


def test_fetril_trains_its_head_on_the_nearest_new_class_moved_to_each_old_mean():
    method, features, _ = fitted("fetril", head_epochs=3, head_batch_size=1000, head_lr=0.01, head_weight_decay=0.1)
    head, is_new = method.model.classifier, LABELS >= 4
    weights = np.c_[array(head.weight), array(head.bias)]
    method.fit(torch.tensor(features[is_new]).float(), torch.tensor(LABELS[is_new]), key=0)

    means = np.stack([features[label == LABELS].mean(0) for label in range(6)])
    lenders = 4 + (unit(means) @ unit(means[4:]).T).argmax(1)
    assert set(lenders[:4]) == {4, 5}
    parts = [features[lender == LABELS] - means[lender] + means[label] for label, lender in enumerate(lenders)]
    targets = np.eye(6).repeat([len(part) for part in parts], axis=0)
    rows, velocity = np.c_[np.concatenate(parts), np.ones(len(targets))], 0
    for lr in 0.01, 0.0075, 0.0025:
        velocity = 0.9 * velocity + (softmax(rows @ weights.T) - targets).T @ rows / len(rows) + 0.1 * weights
        weights = weights - lr * velocity
    np.testing.assert_allclose(np.c_[array(head.weight), array(head.bias)], weights, atol=1e-5)


def test_acil_after_three_tasks_is_one_ridge_regression_on_all_of_them():
    method, features, queries = fitted("acil", features=40, penalty=3)
    projection = array(method.model.classifier.project.weight)
    assert 0.9 < np.abs(projection).max() * len(projection) ** 0.5 <= 1  # the penalty is meant for this scale
    hidden = np.maximum(features @ projection, 0)
    weights = np.linalg.solve(hidden.T @ hidden + 3 * np.eye(40), hidden.T @ np.eye(6)[LABELS])
    np.testing.assert_allclose(scores(method, queries), np.maximum(queries @ projection, 0) @ weights, atol=1e-4)


def test_pass_learns_four_turns_holds_its_features_and_replays_noisy_means():
    task, labels, random = ThirdTask("pass"), np.array([5, 4, 4, 5, 5, 4]), np.random.RandomState(0)
    method, head, old = task.method, task.model.classifier, random.randn(4, 9, task.model.dim)
    method.moments[:4] = torch.stack([method.summarise(torch.tensor(rows)) for rows in old])
    batch = Batch(task.images, 1, 4, [labels], derive(0, ROWS), 0, teacher=method.teacher)
    found = {name: value.item() for name, value in task.stage("train").losses(batch).items()}

    def logits(rows):
        return rows @ array(head.weight).T + array(head.bias)

    turned = torch.tensor(np.stack([np.rot90(image, k, (1, 2)) for image in task.images.numpy() for k in range(4)]))
    features, draws = array(task.model.features(turned)), batch.generator("means")
    drawn = draws.randint(4, size=2 * 64)
    noisy = old.mean(1)[drawn] + draws.standard_normal((128, old.shape[2])) * old.var(1, ddof=1).mean() ** 0.5
    expected = {
        "ce": ce(logits(features) / 0.1, [4 * label + k for label in labels for k in range(4)]),
        "drift": np.linalg.norm(features - array(method.teacher(turned))),
        "means": ce(logits(noisy) / 0.1, 4 * drawn),
    }
    assert found == pytest.approx(expected, rel=1e-4)
    assert all(hasattr(method.settings, f"{name}_weight") for name in ("drift", "means"))
    np.testing.assert_allclose(task.of(task.model), logits(features[::4])[:, ::4], atol=1e-4)
