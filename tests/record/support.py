import signal
from pathlib import Path

from tests.support import TINY

SMALL = TINY | {"data.train_per_class": 6, "data.test_per_class": 8, "protocol.memory": 12, "data.image_size": 16}
SMALL |= {"stages.balance.epochs": 2}


def run(out, overrides=None, source=None, preset="demo", base=SMALL, overwrite=False):
    """`harness.run` without its page and its audit, which other tests cover. Call it on a rank."""
    from harness.config import load_config
    from harness.experiment.runner import run_experiment
    from harness.process import borrowed_process

    with borrowed_process():
        return run_experiment(load_config(preset, base | (overrides or {})), Path(out), source, overwrite, audit=False)


def run_until(out, task, stage, overrides=None, steps=1, **options):
    """Stop with a real TERM, so many steps into a stage of a task (from 0). Call it on a rank."""
    import harness
    from harness.experiment.progress import Meter

    complete = Meter.complete

    def signalling(meter, line, done):
        if (meter.stage.task, meter.stage.name, done) == (task, stage, steps):
            signal.raise_signal(signal.SIGTERM)
        return complete(meter, line, done)

    Meter.complete = signalling
    try:
        run(out, overrides, **options)
    except harness.Interrupted:
        return
    finally:
        Meter.complete = complete
    raise AssertionError("the run never came to that step")


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
