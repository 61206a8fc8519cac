from collections import Counter

import numpy as np
import pytest

from sharding.plan import Plan
from sharding.randomness import derive, uniform


@pytest.mark.parametrize("seed", range(20))
def test_an_epoch_holds_each_sample_once_however_ranks_divide_it(seed):
    random = np.random.RandomState(seed)
    ids, ranks = random.choice(1000, random.randint(1, 90), replace=False), random.randint(1, 9)
    plan = Plan(ids, seed, random.randint(1, 20), epochs=2, views=2)
    for epoch in range(2):
        draws = [plan.draw(epoch * plan.steps_per_epoch + step) for step in range(plan.steps_per_epoch)]
        parts = [draw.of_rank(rank, ranks) for draw in draws for rank in range(ranks)]
        assert sorted(np.concatenate([part.ids for part in parts])) == sorted(ids)
        assert np.array_equal(np.hstack([part.keys for part in parts]), np.hstack([draw.keys for draw in draws]))


def test_a_step_does_not_depend_on_the_steps_before_it_and_no_view_repeats():
    walked, jumped = (Plan(np.arange(50), 3, 8, 4, views=2) for _ in range(2))
    draws = [walked.draw(step) for step in range(walked.steps)]
    assert np.array_equal(jumped.draw(17).keys, draws[17].keys)
    assert not np.array_equal(draws[0].ids, draws[7].ids)
    assert len(np.unique(np.hstack([draw.keys for draw in draws]))) == 50 * 4 * 2


def test_fixed_views_are_distinct_draws_from_a_few():
    plan = Plan(np.arange(5), 0, 5, 200, views=2, fixed_views=4)
    draws = [plan.draw(step) for step in range(plan.steps)]
    assert all((draw.keys[0] != draw.keys[1]).all() for draw in draws)
    uses = Counter(np.hstack([draw.keys for draw in draws]).ravel().tolist())
    assert len(uses) == 5 * 4
    assert 70 < min(uses.values()) <= max(uses.values()) < 130


def test_repeated_augmentation_sees_a_third_of_the_images_in_three_views():
    plan = Plan(np.arange(100), 0, 30, 1, drop_last=True, repeats=3)
    draws = [plan.draw(step) for step in range(plan.steps)]
    assert list(Counter(np.concatenate([draw.ids for draw in draws])).values()) == [3] * 30
    assert len(np.unique(np.hstack([draw.keys for draw in draws]))) == 90


def test_draws_are_uniform_and_purposes_independent():
    keys = derive(0, np.arange(20_000))
    draws = np.hstack([uniform(keys, "a", 2), uniform(keys, "b", 1)])
    assert np.histogram(draws, 10, (0, 1))[0] == pytest.approx([6000] * 10, rel=0.05)
    assert np.corrcoef(draws.T) == pytest.approx(np.eye(3), abs=0.03)
    assert derive(0, 0)[0] == 0xE220A8397B1DCDAF  # SplitMix64's first output from seed 0
