"""A program that follows a release's README, docs/ or examples/ keeps working. What they do not show may change."""

import re
from pathlib import Path

import pytest

from tests.promises import probes
from tests.support import cil, on_ranks

pytestmark = pytest.mark.system

# The Python that the manuals show, by module or class. In a call, `name=...` is an argument that may be left out.
SHOWN = {
    "harness": [
        "run(config, out, overrides=..., start_from=..., overwrite=...)",
        "smoke(config, overrides=...)",
        "load_model(folder, task=...)",
        *("InputError", "Interrupted", "RunError"),
    ],
    "harness.report": ["write_report(folders, out_file)"],
    "harness.losses": ["cec_loss(z, labels, temperature=...)", "cfc_loss(z, labels, is_new, old_z, temperature=...)"],
    "harness.methods": [
        "MethodSettings",
        "Stage(name, samples, trains, losses, schedule, views=..., weights=..., frozen=..., teacher=..., no_decay=...,"
        " on_hand=..., events=..., capturable=...)",
        "Herd(refresh=...)",
        "Survey(name, samples, embed, summarise, store)",
        "Features(name, samples, extractors, store)",
        "Statistics(name, samples, measure, store, gradients=...)",
        "Score(name, samples, terms=..., by_class=...)",
    ],
    "harness.methods:Method": [
        *("Settings", "recipe", "defaults", "model", "task", "scores", "measurements", "schedule()"),
        *("uses_memory", "sees_past", "unused_in_first_task", "capturable"),
        *("expand(task)", "stages(task, data)", "choose_exemplars(features, label, count)", "exemplar_values(chunk)"),
    ],
    "harness.methods:Score": ["value"],
    "harness.methods:Task": ["index", "old_classes", "new_classes", "seen_classes"],
    "harness.methods:TaskData": [
        *("new", "memory", "samples", "next_memory", "past", "labels"),
        *("balanced()", "shuffled(ids, purpose)", "class_counts(ids)", "values(name, ids)"),
    ],
    "harness.methods:Batch": [
        *("images", "labels", "ids", "views", "old_classes", "is_new", "memory_rows", "frozen", "teacher"),
        *("all_labels", "counts", "recording", "first_views", "stored(name)", "embed(ids, function)"),
        *("gather(rows)", "own(all_rows)", "share(rows)", "global_sum", "global_mean"),
        *("uniform(purpose, count)", "generator(purpose)", "tensor(values)"),
    ],
    "harness.methods:Chunk": ["images", "labels", "ids", "frozen", "gradients(loss)"],
    "harness.methods.der:DER": ["Settings", "feature_losses(batch, new, old)"],
    "harness.methods.dytox:DyTox": ["feature_losses(batch, new, old)"],
    "harness.methods.mcg:MCG": ["feature_losses(batch, new, old)"],
    "harness.methods.replay:Replay": ["losses(batch)"],
    "harness.models.backbones": ["build_extractor(config)", "fixed_backbone(config)"],
    "harness.models.expandable:ExpandableNetwork": ["newest", "classifier"],
    "harness.models.linear": ["grown_linear(old, inputs, outputs)"],
    "harness.models.network": ["freeze(module)", "frozen_copy(module)", "trainable_copy(module)"],
    "harness.models.network:Network": [
        *("features(images, frozen=...)", "classify(features)", "class_names"),
        *("frozen_extractors()", "needs_images()", "unused_parameters()"),
    ],
}


@pytest.fixture(params=["release", "second_release"])
def each_release(request):
    return request.getfixturevalue(request.param)


def shown_by(release):
    """Each word of its manual and its examples, such as a flag, a preset's name or a part of a key."""
    files = [release.root / "README.md", *release.root.glob("docs/**/*.md"), *release.root.glob("examples/*.py")]
    return {word for file in files for word in re.findall(r"[\w-]+", file.read_text())}


def test_each_side_imports_its_own_code(each_release):
    assert each_release.call(probes.imported_from) == {each_release.root.resolve()}
    assert on_ranks(1, probes.imported_from) == [{Path(__file__).resolve().parents[2]}]


def test_the_python_that_the_manuals_show_still_works(second_release):
    assert {use.partition("(")[0] for uses in SHOWN.values() for use in uses} <= shown_by(second_release)
    assert second_release.call(probes.unusable, SHOWN) == []
    assert probes.unusable(SHOWN) == []


@pytest.mark.parametrize("use", ["gone", "run(config)", "run(out, config)", "run(config, out, gone=...)"])
def test_a_lost_name_or_a_changed_call_is_noticed(use):
    assert probes.unusable({"harness": [use]}) == [f"harness: {use}"]


def test_every_command_takes_its_flags(each_release):
    commands, shown = each_release.call(probes.flags), shown_by(each_release)
    assert "--out" in commands["submit"] & shown
    for command, flags in commands.items():
        done = cil(*command.split(), "--help")
        assert done.returncode == 0, done.stderr
        # Only where a row starts, since one option's help may mention another.
        rows = re.findall(r"^\W{1,6}?(--[\w-]+)(?:[ /]+(--[\w-]+))?", done.stdout, re.MULTILINE)
        assert flags & shown <= {flag for row in rows for flag in row}, f"cil {command}"


def test_every_shipped_file_is_still_listed(each_release):
    kinds = ("protocols", "methods", "studies", "sweeps", "clusters")
    names = {name for kind in kinds for name in each_release.call(probes.shipped, kind)} & shown_by(each_release)
    assert {"demo", "der", "table1", "lambda-grid", "gres"} <= names
    assert names <= {line.split()[0] for line in cil("list").stdout.splitlines() if line.strip()}


def test_every_key_takes_the_values_that_it_took(each_release):
    release, shown = each_release, shown_by(each_release)
    asked = [(preset, {}) for preset in release.call(probes.shipped, "protocols")]
    asked += [("cifar100-b0-10", {"method": method}) for method in release.call(probes.shipped, "methods")]
    asked += [("demo", {key: value}) for key, value in release.call(probes.choices) if value in shown]
    assert ("demo", {"train.precision": "bf16"}) in asked
    resolved = [
        {key: value for key, value in old.items() if key.rpartition(".")[2] in shown}
        for old in release.call(probes.settings, asked)
    ]
    again = probes.settings([(old["preset"], old) for old in resolved])
    for old, new in zip(resolved, again, strict=True):
        assert {key: new.get(key, "missing") for key in old} == old
