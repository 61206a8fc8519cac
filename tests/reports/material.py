"""Run folders with chosen figures, and readers for what a report writes."""

import csv
import io
import json
from contextlib import redirect_stdout
from html.parser import HTMLParser

import numpy as np
import torch
import yaml
from markdown_it import MarkdownIt
from PIL import Image

from harness.config import load_config
from harness.report.contents import Choices
from harness.report.page import read_report
from launchers.cli import app

CLASSES = ["$5 and $6", "<script>alert(1)", "=1+1", "_x|y & [z]", "a_b%", "猫"]  # in sorted order


def write_images(root):
    """Noisy 16-pixel images. Each class has a colour of its own."""
    random = np.random.RandomState(0)
    for label, name in enumerate(CLASSES):
        colour = 60 + 130 * np.array([(label + 1) >> bit & 1 for bit in range(3)])
        for split, count in ("train", 11), ("val", 6 + label):
            (root / split / name).mkdir(parents=True)
            for index in range(count):
                pixels = (colour + random.normal(0, 30, (16, 16, 3))).clip(0, 255).astype(np.uint8)
                Image.fromarray(pixels).save(root / split / name / f"{index}.png")


def held_out_images(root, mean=0.286, std=0.353):
    """Normalised as the preset "demo" says, with their labels."""
    files = [(label, file) for label, name in enumerate(CLASSES) for file in (root / "val" / name).iterdir()]
    pixels = torch.tensor(np.stack([np.asarray(Image.open(file)) for _, file in files])).permute(0, 3, 1, 2)
    return (pixels / 255 - mean) / std, torch.tensor([label for label, _ in files])


def invented_results(config, steps, tasks=None, images=100, **changes):
    tasks = tasks or len(steps)
    return {
        "format": 1,
        "status": "complete" if len(steps) == tasks else "running",
        **dict.fromkeys(("avg", "avg_top5"), float(np.mean(steps)) if steps else None),
        **dict.fromkeys(("last", "last_top5"), steps[-1] if steps else None),
        **{"bwt": -3.0, "fwt": None, "forgetting": 4.0, "params_millions": 1.5},
        **{"step_accuracy": steps, "step_accuracy_top5": steps, "step_parameters": [1_500_000] * len(steps)},
        "accuracy_matrix": [[accuracy] * (task + 1) for task, accuracy in enumerate(steps)],
        **{"other_step_accuracy": {}, "measurements": [{}] * len(steps)},
        "evaluated_on": "validation" if config.data.validation_per_class else "test",
        **{"tasks": tasks, "classes_per_task": [10] * tasks, "test_images_per_task": [images] * tasks},
        "class_names": [f"class {label}" for label in range(10 * tasks)],
        "dataset": {"fingerprint": "abc", "format": "folder", "max_side": None, "skipped": 0},
        **{"world_size": 1, "zero_stage": 0, "precision": "fp32", "restarts": 0, "versions": {}},
        **{"hardware": {"device": "cpu", "name": "none", "threads": 1}, "seconds": {"train": 90.0, "herding": 30.0}},
    } | changes


def invent_run(folder, steps, overrides=None, preset="cifar100-mini", **results):
    config = load_config(preset, overrides)
    folder.mkdir(parents=True)
    (folder / "config.yaml").write_text(yaml.safe_dump(config.as_dict()))
    (folder / "results.json").write_text(json.dumps(invented_results(config, steps, **results)))
    return folder


class Page(HTMLParser):
    """Its tags, its pieces of text, and its tables by title."""

    def __init__(self, source):
        super().__init__()
        self.tags, self.texts, self.tables, self.tag, self.heading = [], [], {}, None, None
        self.feed(source if isinstance(source, str) else source.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.tag = tag
        if tag == "table":
            self.tables.setdefault(self.heading, []).append([])
        elif tag == "tr":
            self.tables[self.heading][-1].append([])
        elif tag in ("td", "th"):
            self.tables[self.heading][-1][-1].append("")

    def handle_endtag(self, tag):
        self.tag = None

    def handle_data(self, text):
        self.texts.append(text)
        if self.tag == "h3":
            self.heading = text
        elif self.tag in ("td", "th"):
            self.tables[self.heading][-1][-1][-1] += text


def read_csv(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def parts(folder, **options):
    """The report's tables and charts by file name, undrawn."""
    sections = read_report([folder], Choices(**options)).sections
    return {section.prefix + part.name: part for section in sections for part in (*section.tables, *section.charts)}


def printed(*arguments):
    """The output of a `cil` command that trains nothing, run in this process."""
    with redirect_stdout(io.StringIO()) as output:
        app([str(argument) for argument in arguments], standalone_mode=False)
    return output.getvalue()


def markdown_tables(text):
    return Page(MarkdownIt().enable("table").render(text)).tables[None]
