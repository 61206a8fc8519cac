"""How much of a slow link's time is added to a step, with `engine.overlap` on and off.

    python -m benchmarks.slow_link --out benchmarks/results/slow-link.json

It needs root, iproute2 and two cores. Two CPU ranks train full-width `der-contrastive` in two network namespaces, which
it makes and removes. Each round times every kind of step on the bare link, and on the link slowed by `tc tbf`.
The link's time is what the slowing adds to an all-reduce of the gradients alone.
"""

import argparse
import functools
import os
import subprocess
import sys
from contextlib import ExitStack, closing
from pathlib import Path

from tests.cluster.cable import ADDRESSES, joined_namespaces, tool

TASKS = (10, 1)  # the first has no frozen work, so only its backward pass can hide the transfer


def launch() -> int:
    shared = os.environ | {"MASTER_ADDR": ADDRESSES[0], "MASTER_PORT": "29500", "GLOO_SOCKET_IFNAME": "cable"}
    shared |= {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "1", "LOCAL_RANK": "0", "OMP_NUM_THREADS": "1"}
    with joined_namespaces() as names, ExitStack() as stack:
        ranks = []
        for rank, name in enumerate(names):
            command = [tool("ip"), "netns", "exec", name, sys.executable, "-m", "benchmarks.slow_link", *sys.argv[1:]]
            ranks.append(
                stack.enter_context(subprocess.Popen([*command, "--inside"], env=shared | {"RANK": str(rank)}))
            )
            stack.callback(ranks[-1].kill)
        return int(any(process.wait() for process in ranks))


def measure(options: argparse.Namespace) -> None:
    import torch
    import torch.distributed as dist

    from harness.benchmark.protocol import Benchmark
    from harness.config import load_config
    from harness.speed.meters import alternated, ratio_spread, spread, timed
    from harness.speed.workload import main_stage, thumbnails
    from harness.training.distributed import Control, start_runtime
    from harness.training.executor import Executor
    from sharding.files.atomic import write_json

    settings = {"protocol.dataset": "any", "engine.device": "cpu", "train.batch_size": options.batch}
    config = load_config("cifar100-b0-10", settings | {"model.width": options.width})
    runtime, benchmark = start_runtime(config), Benchmark(config, thumbnails(options.batch)[0])
    queues = {"bare": ["pfifo"], "slowed": ["tbf", "rate", options.rate, "burst", "256kb", "latency", "5ms"]}

    def on_link(link, work):
        subprocess.run([tool("tc"), "qdisc", "replace", "dev", "cable", "root", *queues[link]], check=True)
        dist.barrier()
        return timed(runtime, lambda: (work(), dist.barrier()))

    def of_task(task, stack):
        works = {}
        for name, overlap in ("off", False), ("on", True):
            own = config.changed("engine", overlap=overlap)
            executor = stack.enter_context(closing(Executor(own, benchmark, Control(runtime))))
            trainer = executor.trainer(*main_stage(own, benchmark, task - 1, options.batch, 2 / 7), key=0)
            batches = stack.enter_context(trainer.session())
            works[name] = lambda trainer=trainer, batches=batches: trainer.step(next(batches), 0.01)
            works[name]()
        gradients = torch.zeros(sum(parameter.numel() for parameter in trainer.parameters.values()))
        works["transfer"] = functools.partial(dist.all_reduce, gradients)
        sides = {f"{name}, {link}": functools.partial(on_link, link, works[name]) for name in works for link in queues}
        if extract := trainer.extract:
            images = trainer.batch(next(batches)).images
            sides["frozen work"] = functools.partial(on_link, "bare", lambda: extract(images))
        rounds = alternated(sides, options.rounds)

        def added(name):
            return [slow - bare for slow, bare in zip(rounds[f"{name}, slowed"], rounds[f"{name}, bare"], strict=True)]

        return {
            "gradient_bytes": gradients.nbytes,
            "seconds": {name: spread(values) for name, values in rounds.items()},
            "share_of_link_added": {name: ratio_spread(added(name), added("transfer")) for name in ("off", "on")},
        }

    figures = {
        "hardware": runtime.hardware(),
        **{key: vars(options)[key] for key in ("rate", "batch", "width", "rounds")},
    }
    for task in TASKS:
        with ExitStack() as stack:
            found = figures[f"task {task}"] = of_task(task, stack)
        if runtime.rank == 0:
            for kind, unit in ("seconds", "s"), ("share_of_link_added", "of the link's time added"):
                for name, values in found[kind].items():
                    print("task {}, {}: {median:.2f} ({least:.2f} to {most:.2f}) {}".format(task, name, unit, **values))
            if options.out:
                write_json(options.out, figures)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rate", default="400mbit", help="of the slowed link, each way, as tc takes it")
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--width", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--out", type=Path)
    parser.add_argument("--inside", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.inside:
        measure(options)
    else:
        sys.exit(launch())
