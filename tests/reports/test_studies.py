import time

import pytest

from harness.benchmark.data import planned_benchmark
from harness.config import load_config
from harness.config.files import shipped_names
from harness.experiment.forecast import forecast
from harness.studies.published import der_curve, published_figures
from harness.studies.study import is_study, load_study
from launchers.summaries import print_results
from sharding.errors import InputError
from tests.reports.material import invented_results

STUDY = """\
presets: [cifar100-mini]
orders: [der-1, der-2]
seeds: [1, 2]
settings: {method: der, protocol: {memory: 100}}
rows:
  plain:
  small: {protocol.memory_per_class: 3, seeds: 7}
"""


def study(tmp_path, text):
    (tmp_path / "mine.yaml").write_text(text)
    return load_study(tmp_path / "mine.yaml")


def test_rows_repeat_over_orders_and_seeds(tmp_path):
    runs = [(label, c.protocol.order, c.seed, c.protocol.memory) for label, c, *_ in study(tmp_path, STUDY).runs()]
    plain = [("plain", order, seed, 100) for order in ("der-1", "der-2") for seed in (1, 2)]
    assert runs == [*plain, ("small", "der-1", 7, None), ("small", "der-2", 7, None)]


def test_overrides_win_and_equal_runs_are_listed_once(tmp_path):
    overrides = {"preset": "demo", "method": "replay", "protocol.order": "natural", "seed": 5, "protocol.memory": 40}
    runs = study(tmp_path, STUDY).runs(overrides)
    assert [run[:2] for run in runs] == [(label, load_config("demo", overrides)) for label in ("plain", "small")]


def test_a_sweep_file_is_not_a_study(tmp_path):
    (tmp_path / "sweep.yaml").write_text("method: grid\nparameters: {}\n")
    (tmp_path / "mine.yaml").write_text(STUDY)
    answers = [is_study(source) for source in ("table6", tmp_path / "mine.yaml", tmp_path / "sweep.yaml", "table99")]
    assert answers == [True, True, False, False]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("rows: [der]", "give each row a label"),
        ("rows: {a: der}", "give each row a label"),
        ("order: [der-1]\nrows: {a: }", "Did you mean orders"),
        ("rows: {a: {method.lamda1: 1}}", "Row 'a' .* Did you mean method.lambda1"),
        ("rows: {a: {published: {demo: {avg: high}}}}", "a figure such as"),
        ("format: 2\nrows: {a: }", "Upgrade"),
        (f"seeds: {list(range(5000))}\norders: {list(range(5000))}\nrows: {{a: }}", "more than 2,000 runs"),
    ],
    ids=range(7),
)
def test_a_bad_study_is_refused_quickly(tmp_path, text, message):
    start = time.process_time()
    with pytest.raises(InputError, match=message):
        study(tmp_path, text).runs()
    assert time.process_time() - start < 3


def test_every_shipped_study_resolves():
    sizes = {name: len(load_study(name).runs()) for name in shipped_names("studies")}
    # Counted from the paper's tables: the cells of implemented methods, times three orders in Tables 2, 4 and 5.
    assert [sizes[f"table{number}"] for number in range(1, 14)] == [29, 111, 4, 9, 12, 7, 5, 3, 4, 3, 4, 2, 3]
    assert (sizes["mini-evidence"], sizes["mini-view-bank"], sizes["pycil-split"]) == (21, 9, 39)
    boards = [*load_study("mini-leaderboard").runs(), *load_study("mini-pretrained").runs()]
    unranked = ["tpcil", "l2p", "dualprompt", "coda-prompt"]
    assert sorted([*unranked, *(c.method.name for _, c, *_ in boards)]) == sorted(shipped_names("methods"))


@pytest.mark.parametrize(("name", "runs"), [("same-views", 9), ("same-views-imagenet", 3)])
def test_der_is_given_tagfexs_own_views(name, runs):
    configs = [config for label, config, *_ in load_study(name).runs() if "plain" not in label]
    own = load_config(configs[0].preset, {"method": "tagfex"}).augment
    assert [config.augment for config in configs] == [own] * runs
    views = {c.method.name: c.method.ce_views for c in configs if c.method.name != "tagfex"}
    assert views == {"der-two-view": 2, "der-contrastive": 2}


def test_coda_prompt_is_tested_on_whole_images_as_in_pilot():
    crops = {label: config.augment.test_crop for label, config, *_ in load_study("pretrained").runs()}
    assert (crops["CODA-Prompt"], crops["L2P"]) == ("whole", "centre")


def finished(preset, overrides=None, **changes):
    config = load_config(preset, overrides)
    images = {"cifar100": 1000, "imagenet100": 500, "imagenet1000": 5000}[config.protocol.dataset]
    train = {"cifar100": 50_000, "imagenet100": 129_395, "imagenet1000": 1_281_167}[config.protocol.dataset]
    sizes = {"images": images, "train_images_per_task": [train]}
    return config, invented_results(config, [70.0] * 10, **sizes | changes)


def test_the_default_run_meets_tables_2_and_3():
    mean, single = published_figures(*finished("cifar100-b0-10"))
    assert (mean.source[-7:], mean.figures["avg"], single.figures["avg"]) == ("Table 2", "77.17 ± 1.11", "77.33")
    assert "mean over 3 class orders" in mean.departures[0]
    (whole,) = published_figures(*finished("cifar100-b0-10"), ["der-1", "der-2", "der-3"])
    assert whole.departures == []


def test_tagfex_meets_its_published_figures_only_in_its_own_class_order():
    (entry,) = published_figures(*finished("cifar100-b0-10", {"method": "tagfex", "protocol.order": "pycil"}))
    assert (entry.figures, entry.departures) == ({"avg": "78.45", "last": "68.23"}, [])
    assert published_figures(*finished("cifar100-b0-10", {"method": "tagfex"})) == []


def test_an_ablation_meets_its_own_row():
    settings = {"method.lambda2": 0, "method.feature_adjustment": False}
    figures = [entry.figures for entry in published_figures(*finished("imagenet100-b0-10", settings))]
    assert figures == [
        {"avg": "79.25", "last": "70.30"},
        {"bwt_representation": "-11.00", "fwt_representation": "-6.15"},
    ]


@pytest.mark.parametrize(
    ("preset", "overrides", "changes"),
    [
        ("cifar100-mini", {}, {}),
        ("cifar100-b0-10", {"train.epochs": 10}, {}),
        ("cifar100-b0-10", {"method.lambda1": 0.5}, {}),
        ("cifar100-b0-10", {"protocol.order": "pycil"}, {}),
        ("cifar100-b0-10", {"protocol.memory": 1000}, {}),
        ("cifar100-b0-10", {"data.validation_per_class": 100}, {}),
        ("cifar100-b0-10", {}, {"images": 20}),
        ("cifar100-b0-10", {}, {"status": "running"}),
        ("imagenet100-b0-10", {"protocol.subset": "pycil"}, {}),
    ],
)
def test_nothing_is_published_for_another_experiment(preset, overrides, changes):
    assert published_figures(*finished(preset, overrides, **changes)) == []


def test_each_departure_is_flagged():
    dataset = {"fingerprint": "abc", "max_side": 256, "skipped": 0}
    (entry,) = published_figures(*finished("imagenet1000-b0-10", {"method.view_bank": 8}, dataset=dataset))
    assert entry.figures["last_top5"] == "86.23"
    assert [word in text for word, text in zip(("256", "view bank", "assumed"), entry.departures, strict=True)] == [
        1
    ] * 3
    (baseline,) = published_figures(*finished("cifar100-b0-10", {"method": "icarl"}))
    assert "another recipe" in baseline.departures[-1]


def test_every_published_row_runs_and_says_how_it_departs():
    assert all(row.run for name in shipped_names("studies") for row in load_study(name).rows.values())
    (tpcil,) = published_figures(*finished("imagenet100-b50-10", {"method": "tpcil"}))
    assert tpcil.figures["avg"] == "74.81" and "reconstruction" in tpcil.departures[-1]
    (rpsnet,) = published_figures(*finished("cifar100-b0-10", {"method": "rpsnet"}))
    assert rpsnet.figures["avg"] == "68.60" and "by test accuracy" in rpsnet.departures[-1]


@pytest.mark.parametrize(
    ("preset", "top", "printed"),
    [("cifar100-b0-5", 1, 76.80), ("cifar100-b0-20", 1, 74.09), ("imagenet1000-b0-10", 5, 88.17)],
)
def test_ders_curves_average_to_the_printed_figures(preset, top, printed):
    curve = der_curve(*finished(preset))
    assert (curve.top, sum(curve.accuracy) / len(curve.accuracy)) == (top, pytest.approx(printed, abs=0.011))


def test_the_closing_table_shows_published_figures(capsys, tmp_path):
    print_results(*finished("cifar100-b0-10", {"method": "der"}), tmp_path)
    printed = capsys.readouterr().out
    assert "75.36 ± 0.36" in printed and "* The published figure is a mean over 3" in printed
    print_results(*finished("cifar100-mini"), tmp_path)
    assert "published" not in capsys.readouterr().out.replace(str(tmp_path), "")


@pytest.mark.parametrize(("name", "tightest"), [("mini-fair-arithmetic", min), ("mini-fair-memory", max)])
def test_every_row_of_a_fair_study_can_meet_its_tightest_budget(name, tightest):
    study = load_study(name)
    [(key, values)] = study.over.items()
    for _, config, *_ in study.runs({key: tightest(values)}):
        budget = config.protocol.budget_tflop
        assert forecast(config, planned_benchmark(config)).tflop == pytest.approx(budget, rel=0.02)
