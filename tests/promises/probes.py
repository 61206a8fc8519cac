"""Functions that are sent to a process of the release, of today's code, or of both. Each imports the product itself."""

import ast
import inspect
import json
import pkgutil
import signal
import sys
from pathlib import Path

PACKAGES = ("harness", "sharding", "launchers")
TIMINGS = ("images_per_second", "seconds_left", "data_wait")


# For both sides, so they use only what is promised.


def imported_from():
    """The folders that this process has imported the product from."""
    modules = [module for name, module in sys.modules.items() if name.partition(".")[0] in PACKAGES]
    files = {module.__name__: Path(module.__file__).resolve() for module in modules}
    return {file.parents[name.count(".") + (file.stem == "__init__")] for name, file in files.items()}


def outcome(folder):
    """A finished run: its results, its log without timings, and the weights and outputs of each task's model."""
    import torch

    import harness

    results = json.loads((folder / "results.json").read_text())
    lines = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    images = torch.randn(3, 3, 28, 28, generator=torch.Generator().manual_seed(0))
    models = []
    for task in range(results["tasks"]):
        model = harness.load_model(folder, task=task)
        with torch.no_grad():
            tensors = model.state_dict() | {"(outputs)": model(images)}
        models.append({name: tensor.numpy() for name, tensor in tensors.items()})
    log = [{key: value for key, value in line.items() if key not in TIMINGS} for line in lines]
    return {"results": results, "log": log, "models": models, "class_names": list(model.class_names)}


def settings(choices):
    """Every key of each (preset, overrides), resolved."""
    from harness.config import flatten, load_config

    return [flatten(load_config(preset, overrides).as_dict()) for preset, overrides in choices]


def unusable(shown):
    """Those uses in `shown` that would fail: a name that is gone, or a call that it no longer takes."""
    return [f"{owner}: {use}" for owner, uses in shown.items() for use in uses if not _is_usable(owner, use)]


def _is_usable(path, use):
    expression = ast.parse(use, mode="eval").body
    name = use.partition("(")[0]
    try:
        owner = pkgutil.resolve_name(path)
        if not isinstance(expression, ast.Call):
            fields = [field for base in getattr(owner, "__mro__", ()) for field in inspect.get_annotations(base)]
            return hasattr(owner, name) or name in fields
        # The manual names each argument, so they may be passed by place or by name.
        places = ["self"] * inspect.isclass(owner) + [argument.id for argument in expression.args]
        signature = inspect.signature(getattr(owner, name))
        signature.bind(*places)
        signature.bind(**dict.fromkeys([*places, *(keyword.arg for keyword in expression.keywords)]))
        return list(signature.parameters)[: len(places)] == places
    except (ImportError, AttributeError, TypeError):
        return False


# For the release alone. It never changes, so they may reach into it.


def flags():
    """The options of `cil` itself, under "", and of each of its commands."""
    from typer.main import get_command

    from launchers.cli import app

    group = get_command(app)
    commands = {"": group} | {name: command for name, command in group.commands.items() if not command.hidden}
    return {
        name: {flag for option in command.params for flag in option.opts + option.secondary_opts if flag[0] == "-"}
        for name, command in commands.items()
    }


def shipped(kind):
    from harness.config.files import shipped_names

    return list(shipped_names(kind))


def choices():
    """Each (key, value) of the keys that take one of a few words."""
    from harness.config import Config

    sections = Config.model_json_schema()["$defs"]
    return [
        (f"{section.lower()}.{key}", value)
        for section, schema in sections.items()
        if section.lower() in Config.model_fields
        for key, field in schema["properties"].items()
        for value in field.get("enum", [])
    ]


def stop_after(step, arguments):
    """`cil <arguments>`, with a real TERM after that many steps of the optimiser."""
    from torch.optim.optimizer import register_optimizer_step_post_hook

    import harness
    from launchers.cli import app

    taken = []

    def count(*_):
        taken.append(None)
        if len(taken) == step:
            signal.raise_signal(signal.SIGTERM)

    register_optimizer_step_post_hook(count)
    try:
        app([str(argument) for argument in arguments], standalone_mode=False)
    except harness.Interrupted:
        return len(taken)


def run_without_page(arguments):
    """`cil <arguments>`, less the drawing of its page, which is most of a tiny run's time."""
    import harness.api
    from launchers.cli import app

    harness.api._write_page = lambda out: None
    app([str(argument) for argument in arguments], standalone_mode=False)


def code_hash():
    from harness.results import code_hash

    return code_hash()
