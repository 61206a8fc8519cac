"""The optimisers, the linear decay and label smoothing."""

import math

import pytest
import torch
from torch import nn

import harness
from harness.benchmark.data import planned_benchmark
from harness.config import Schedule, load_config
from harness.config.files import shipped_names
from harness.methods.lifecycle import new_method, phases
from harness.storage.folder import read_results
from harness.training.modes import to_optimise
from harness.training.optimizer import Muon, Trained, build_optimizer, learning_rate, orthogonalised
from tests.methods.watching import assert_same_losses_on_two_ranks, without_pages
from tests.pretrained.material import without_hub
from tests.support import TINY, assert_same_run, cil, logged, on_ranks, run_interrupted, words

SHORT = {"protocol.classes": 4, "data.test_per_class": 4, "method": "der"}
OWN = '''
import torch

class Noisy(torch.optim.Optimizer):
    """Its state is made in its first step, and has tensors, numbers and a value of the group. It draws at random."""

    def __init__(self, groups, lr):
        super().__init__(groups, {"lr": lr, "pace": 1.0})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            group["pace"] *= 0.9
            for weight in group["params"]:
                state = self.state[weight]
                state["count"] = state.get("count", 0) + 1
                mean = state.setdefault("mean", torch.zeros_like(weight)).lerp_(weight.grad, 1 / state["count"])
                weight -= group["lr"] * group["pace"] * (mean / (1 + mean.norm()) + 0.01 * torch.randn(weight.shape))
'''


def by_singular_values(matrix):
    """The Newton-Schulz steps are a polynomial of each singular value."""
    left, values, right = torch.linalg.svd(matrix / matrix.norm(), full_matrices=False)
    for _ in range(3):
        values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
    return left * values @ right


@pytest.mark.parametrize("shape", [(4, 3, 3, 3), (16, 2, 1, 1), (5, 9), (9, 5)])
def test_an_update_is_orthogonalised_with_one_row_for_each_filter(shape):
    update = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    expected = by_singular_values(update.flatten(1).double()).view(shape).float()
    layouts = [update, update.contiguous(memory_format=torch.channels_last)] if len(shape) == 4 else [update]
    for laid_out in layouts:
        torch.testing.assert_close(orthogonalised(laid_out, torch.float32), expected, atol=1e-4, rtol=0)
    assert not orthogonalised(torch.zeros(shape), torch.float32).any()


@pytest.mark.parametrize(("rest", "rate"), [("sgd", 0.1 * 3 * 0.5), ("adamw", 0.1 * 3 * 0.2 * math.sqrt(6))])
def test_muon_takes_nesterov_steps_with_decoupled_decay_and_leaves_the_rest_to_the_other_optimiser(rest, rate):
    torch.manual_seed(0)
    matrix, bias = nn.Parameter(torch.randn(4, 6)), nn.Parameter(torch.randn(4))
    schedule = Schedule(optimizer="muon", muon_rest=rest, muon_factor=3)
    optimizer = build_optimizer(Trained({"matrix": matrix, "bias": bias}, (), {}, {matrix}), schedule)
    optimizer.state[matrix]["momentum_buffer"] = torch.zeros(4, 6)
    expected, momentum, twin = matrix.detach().clone(), 0, nn.Parameter(bias.detach().clone())
    kind, options = (torch.optim.SGD, {"momentum": 0.9}) if rest == "sgd" else (torch.optim.AdamW, {})
    plain = kind([twin], 0.1, weight_decay=5e-4, **options)
    for _ in range(3):
        matrix.grad, bias.grad = torch.randn(4, 6), torch.randn(4)
        twin.grad, momentum = bias.grad.clone(), 0.8 * momentum + matrix.grad
        expected = expected * (1 - rate * 0.05) - rate * by_singular_values(matrix.grad + 0.8 * momentum)
        optimizer.step()
        plain.step()
    torch.testing.assert_close([matrix.detach(), bias], [expected, twin], atol=1e-4, rtol=0)


def test_adam_couples_its_decay_and_nesterov_looks_ahead():
    def moved(**keys):
        weight = nn.Parameter(torch.ones(1))
        weight.grad = torch.full((1,), -0.25)
        build_optimizer(Trained({"weight": weight}, (), {}, ()), Schedule(weight_decay=0.5, **keys)).step()
        return weight.item() - 1

    assert moved(optimizer="adam") == pytest.approx(-0.1, abs=1e-6)  # the sign of -0.25 + 0.5
    assert moved(optimizer="adamw") == pytest.approx(0.1 - 0.05, abs=1e-6)
    assert (moved(), moved(nesterov=True)) == pytest.approx((-0.025, -0.025 * 1.9), abs=1e-6)


def halved_for_vectors(groups, lr):
    weights = [weight for group in groups for weight in group["params"]]
    return torch.optim.SGD([{"params": [own], "lr": lr if own.dim() > 1 else lr / 2} for own in weights])


def test_a_users_own_groups_keep_their_share_of_the_rate():
    parameters = {"matrix": nn.Parameter(torch.ones(2, 2)), "bias": nn.Parameter(torch.ones(2))}
    schedule = load_config("demo", {"train.optimizer": halved_for_vectors}).schedule()
    optimizer = build_optimizer(Trained(parameters, (), {}, ()), schedule)
    assert [group["factor"] for group in optimizer.param_groups] == [1, 0.5]


def test_a_linear_decay_runs_from_the_end_of_warm_up_to_the_final_rate():
    schedule = Schedule(epochs=5, warmup=1, warmup_from=0, lr=1, final_lr=0.2, decay="linear")
    assert [learning_rate(schedule, step, 2) for step in (1, 2, 6, 9)] == pytest.approx([0.5, 1, 0.6, 0.3])


@pytest.mark.parametrize("method", [name for name in shipped_names("methods") if name not in ("simplecil", "ranpac")])
def test_muon_takes_a_methods_hidden_layers_and_its_recipes_optimiser_keeps_the_rest(method):
    own = {"method": method, "model.width": 4} | without_hub(method)
    usual, config = load_config("demo", own), load_config("demo", own | {"train.optimizer": "muon"})
    assert (config.train.muon_rest, config.train.lr) == (usual.train.elementwise_optimizer, usual.train.lr)
    benchmark = planned_benchmark(config)
    learner = new_method(config, benchmark.tasks[:1])
    stage = next(phases(learner, benchmark.data(learner.task, benchmark.train[0][:0])))
    trained = to_optimise(learner, stage)
    optimizer = build_optimizer(trained, stage.schedule)
    assert isinstance(optimizer, Muon) != (method in ("l2p", "dualprompt", "coda-prompt"))  # prompts are no layers
    assert not [name for name, own in trained.parameters.items() if "classifier" in name and own in trained.matrices]
    assert sum(len(group["params"]) for group in optimizer.param_groups) == len(trained.parameters)


def test_a_saved_config_with_muon_gives_another_method_its_own_optimiser_for_the_rest(tmp_path):
    (tmp_path / "config.yaml").write_text(load_config("demo", {"method": "dytox", "train.optimizer": "muon"}).as_yaml())
    train = load_config(tmp_path / "config.yaml", {"method": "der"}).train
    assert (train.optimizer, train.muon_rest, train.lr) == ("muon", "sgd", 0.1)


@pytest.mark.parametrize(
    "keys",
    [
        {"train.optimizer": "muon", "train.nesterov": True, "train.label_smoothing": 0.1},
        {"train.optimizer": "muon", "train.muon_rest": "adamw", "stages.balance.optimizer": "adam"},
        {"train.optimizer": "own.py:Noisy"},
    ],
    ids=["muon", "muon and adam", "own"],
)
@pytest.mark.system
def test_an_optimiser_continues_exactly_and_takes_the_same_steps_on_two_ranks(keys, tmp_path, monkeypatch):
    (tmp_path / "own.py").write_text(OWN)
    monkeypatch.chdir(tmp_path)

    def whole_and_stopped():
        config = load_config("demo", TINY | SHORT | keys)
        harness.run(config, "whole")
        return run_interrupted(config, "stopped", lambda place: place.stage_steps == 2)

    [places] = on_ranks(1, without_pages, whole_and_stopped)
    assert [place.activity for place in places][:3] == ["train", "train", "balance"]
    assert_same_run("stopped", "whole")
    assert_same_losses_on_two_ranks(tmp_path, SHORT | keys | {"train.lr": 0.02})
    if ":" in keys["train.optimizer"]:
        assert list(read_results(tmp_path / "whole")["plugin_hashes"]) == [f"{tmp_path}/own.py:Noisy"]
        assert [file.read_text() for file in tmp_path.glob("whole/own-code/*/*.py")] == [OWN]


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"train.optimizer": "muon", "engine.zero_stage": 1}, "muon needs whole ones. Use engine.zero_stage=0"),
        ({"stages.balance.optimizer": "torch.optim:RMSprop", "engine.zero_stage": 2}, "RMSprop may need whole ones"),
        ({"train.optimizer": "torch.optim:LBFGS"}, "whose step needs no closure"),
        ({"train.optimizer": "torch.optim:Lion"}, "torch.optim defines no Lion"),
        ({"train.optimizer": "lion"}, "sgd, adam, adamw, muon, or your own as file.py:name"),
    ],
)
def test_an_optimiser_that_cannot_work_is_refused_before_anything_is_written(keys, cause, tmp_path):
    done = cil("demo", *words(TINY | keys), "--out", tmp_path / "run")
    assert done.returncode == 2 and cause in done.stderr and not (tmp_path / "run").exists()


@pytest.mark.parametrize("method", ["der", "icarl", "dytox"])
def test_the_loss_is_linear_in_the_label_smoothing(method, tmp_path):
    def first_losses():
        keys = {"method": method, "protocol.classes": 2, "train.epochs": 1, "data.test_per_class": 1}
        for share in (0, 0.1, 0.3):
            harness.run("demo", tmp_path / str(share), TINY | keys | {"train.label_smoothing": share})
            yield logged(tmp_path / str(share))[0]["loss"]

    [(none, little, more)] = on_ranks(1, without_pages, lambda: list(first_losses()))
    assert abs(more - none) > 1e-4 and more - none == pytest.approx(3 * (little - none), abs=2e-6)
