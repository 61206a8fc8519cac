"""A model of ImageNet-1000 on 1 to 64 GPUs. The traffic and the work are counted; the hardware's speeds are assumed.

    torchrun --nproc-per-node 2 benchmarks/scaling_model.py > benchmarks/results/scaling-model.json

It takes one real step of the last task on two CPU ranks, at full width and batch. No collective's size depends on the
image size, so the images are tiny. A whole run's stages are those that `--dry-run` lists.
"""

import dataclasses
import json
import math
from contextlib import closing
from dataclasses import dataclass

import numpy as np

from harness.benchmark.data import planned_benchmark
from harness.benchmark.protocol import Benchmark
from harness.config import load_config
from harness.experiment.forecast import StageForecast, forecast
from harness.speed.meters import counted_collectives
from harness.speed.projection import BANK_VIEWS
from harness.speed.workload import main_stage
from harness.training.distributed import Control, start_runtime
from harness.training.executor import Executor
from sharding.sources.arrays import ArraySource

PRESET, BATCH, GPUS = "imagenet1000-b0-10", 256, (1, 8, 16, 32, 64)
ASSUMED = {
    "views_per_second_per_gpu": {"exact": 5000, "bank": 12_000},  # at task 10, so with nine frozen extractors or none
    # The host's, for the trained extractor of a step that is not captured; the frozen ones are one replay.
    "launch_seconds": 0.012,
    "gpus_per_node": 8,
    "latency_seconds_per_doubling": {"node": 7e-6, "network": 15e-6},
    "bytes_per_second": {"node": 200e9, "network": 25e9},
    "image_bytes": 115_000,
    "staging_bytes_per_second": 1e9,  # into each node
    "decoded_images_per_second_per_gpu": 6000,
    "compilation_seconds": 300,
    "seconds_to_start_a_stage": 20,
    "checkpoint_seconds": 1,
}
RATES = ASSUMED["views_per_second_per_gpu"]
TRAINED_SECONDS = 1 / RATES["bank"]  # of one view
FROZEN_SECONDS = (1 / RATES["exact"] - 1 / RATES["bank"]) / 9  # of one view in one extractor


@dataclass(frozen=True)
class Traffic:
    """Of the last task's step, in bytes."""

    waited_for: list[int]  # BatchNorm's collectives and the contrastive losses'
    extractor: int  # its gradients
    heads: int  # the other gradients, which leave in the same message
    classifier: int  # those among them that grow from task to task


@dataclass(frozen=True)
class Setup:
    preset: str = PRESET
    bank: bool = False
    captured: bool = True
    overlap: bool = True


def count() -> Traffic | None:
    config = load_config(PRESET, {"data.image_size": 16, "engine.device": "cpu", "engine.overlap": False})
    labels = np.arange(3000) % 1000
    pixels = np.random.RandomState(0).randint(0, 256, (3000, 16, 16, 3), np.uint8)
    names, splits = [f"{label:03d}" for label in range(1000)], ("train", "test")
    dataset = ArraySource("synthetic", names, dict.fromkeys(splits, pixels), dict.fromkeys(splits, labels))
    with closing(Executor(config, Benchmark(config, dataset), Control(start_runtime(config)))) as executor:
        trainer = executor.trainer(*main_stage(config, executor.benchmark, 9, BATCH, 20_000 / 148_000), key=0)
        with trainer.session() as batches:
            [bucket], model = trainer.open_engine().exchange.buckets, trainer.method.model
            with counted_collectives(executor.runtime) as calls:
                trainer.step(next(batches), 0.01)
    sizes, extractor = [size for size, _ in calls], sum(own.nbytes for own in model.newest.parameters())
    sizes.remove(bucket.flat.nbytes)
    traffic = Traffic(sizes, extractor, bucket.flat.nbytes - extractor, model.classifier.weight.nbytes)
    return traffic if executor.runtime.rank == 0 else None


def wire_seconds(sizes: list[float], gpus: int) -> float:
    link = "node" if gpus <= ASSUMED["gpus_per_node"] else "network"
    latency = len(sizes) * math.log2(gpus) * ASSUMED["latency_seconds_per_doubling"][link]
    return latency + 2 * (gpus - 1) / gpus * sum(sizes) / ASSUMED["bytes_per_second"][link]


def step_seconds(traffic: Traffic, setup: Setup, stage: StageForecast, views: float, gpus: int) -> float:
    """A step of so many `views`. The GPU, the loader and the host's launching work at once: the slowest decides."""
    extractors = 0 if stage.bank_views else stage.frozen
    trained, frozen = views / gpus * stage.trained * TRAINED_SECONDS, views / gpus * extractors * FROZEN_SECONDS
    heads = traffic.heads - traffic.classifier * (1 - ((stage.task + 1) / 10) ** 2)
    waits = wire_seconds([heads + stage.trained * traffic.extractor], gpus)
    waits += stage.trained * wire_seconds([size * views / (2 * BATCH) for size in traffic.waited_for], gpus)
    device = trained + (max(frozen, waits) if setup.overlap else frozen + waits)  # the frozen work fills the waits
    host = stage.trained * ASSUMED["launch_seconds"]
    images = views * stage.images * stage.epochs / stage.views
    loading = images / gpus / ASSUMED["decoded_images_per_second_per_gpu"]
    return max(device, loading, 0 if setup.captured or gpus == 1 else host)


def modelled(traffic: Traffic, setup: Setup) -> dict[str, dict]:
    config = load_config(setup.preset, {"method.view_bank": BANK_VIEWS} if setup.bank else {})
    benchmark = planned_benchmark(config)
    stages = forecast(config, benchmark).stages
    last, batch = [stage for stage in stages if stage.trained][-1], config.train.batch_size
    train, test = [len(ids) for ids in benchmark.train], [len(ids) for ids in benchmark.held_out]

    def inference(images: int, passes: int) -> float:
        return max(images / ASSUMED["decoded_images_per_second_per_gpu"], passes * FROZEN_SECONDS)

    def hours(gpus: int) -> dict[str, float]:
        steps = sum(s.steps * step_seconds(traffic, setup, s, s.views / s.steps, gpus) for s in stages)
        # An extractor sees a test image once: the new one sees all so far, and the old ones the new task's.
        seen = [(sum(test[: old + 1]), old * test[old]) for old in range(len(test))]
        seconds = {
            "steps": steps,
            "bank": sum(inference(s.bank_views and s.images, s.bank_views * s.frozen) for s in stages) / gpus,
            "staging": sum(train + test) * ASSUMED["image_bytes"] / ASSUMED["staging_bytes_per_second"],
            "herding": sum(inference(images, images * task) for task, images in enumerate(train, start=1)) / gpus,
            "evaluation": sum(inference(images, images + more) for images, more in seen) / gpus,
            "start-up": ASSUMED["compilation_seconds"] + len(stages) * ASSUMED["seconds_to_start_a_stage"],
            "checkpoints": (steps / config.checkpoint.every_seconds + len(train)) * ASSUMED["checkpoint_seconds"],
        }
        return {part: round(value / 3600, 3) for part, value in ({"all": sum(seconds.values())} | seconds).items()}

    speeds = {gpus: round(batch / step_seconds(traffic, setup, last, 2 * batch, gpus)) for gpus in GPUS}
    return {
        "images_per_second_at_task_10": speeds,
        "16_against_8": round(speeds[16] / speeds[8], 2),
        "hours": {gpus: hours(gpus) for gpus in GPUS},
    }


SETUPS = {
    "batch 256, the defaults": Setup(captured=False),
    "batch 256, captured": Setup(),
    "batch 256, captured, no overlap": Setup(overlap=False),
    "batch 256, captured, bank": Setup(bank=True),
    "batch 2,048, the defaults": Setup(f"{PRESET}-batch2048", captured=False),
    "batch 2,048, captured": Setup(f"{PRESET}-batch2048"),
}

if __name__ == "__main__" and (traffic := count()):
    counted = dataclasses.asdict(traffic)
    counted["waited_for"] = {"collectives": len(traffic.waited_for), "bytes": sum(traffic.waited_for)}
    results = {name: modelled(traffic, setup) for name, setup in SETUPS.items()}
    print(json.dumps({"counted": counted, "assumed": ASSUMED, "modelled": results}, indent=1))
