"""Forward passes over many images, divided among the ranks: evaluation, herding and the other phases.

Work is dealt out in chunks that depend only on the data, so an image meets the same batch at any world size.
"""

from collections import ChainMap, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from harness.benchmark.memory import at_random, by_class, herd
from harness.benchmark.metrics import class_scores
from harness.benchmark.protocol import Benchmark
from harness.benchmark.stored import Stored
from harness.benchmark.sums import Sums
from harness.errors import RunError
from harness.methods import Chunk, Features, Herd, Method, Score, Statistics, Survey, Task
from harness.methods.distillation import unit_mean
from harness.models.network import Network
from harness.training.distributed import Control, seed_torch
from harness.training.feature_cache import FixedFeatures, is_shared
from harness.training.feed import Feed
from harness.training.frozen import FrozenPath
from harness.training.modes import differentiable
from sharding.collectives import gather_objects
from sharding.device import to_device
from sharding.errors import some
from sharding.plan import Draw, Ids
from sharding.randomness import derive, make_key, shuffled

HERDED_VALUES = 1 << 26  # features held at once
Right = dict[str, list[list[int]]]


def _own_choice(method: Method, features: Tensor, label: int, count: int, key: int) -> list[int]:
    count = min(count, len(features))
    seed_torch(make_key(key, "choice", label), features.device)
    rows = torch.as_tensor(method.choose_exemplars(features, label, count)).tolist()[:count]
    if len({row for row in rows if type(row) is int and 0 <= row < len(features)}) < count:
        raise RunError(
            f"{type(method).__name__}.choose_exemplars should give {count} different rows from 0 to "
            f"{len(features) - 1}, and gave {some(rows)}."
        )
    return rows


def _one_row_each(source: str, values: Tensor, chunk: Chunk) -> Tensor:
    if values.shape[:1] != (len(chunk.ids),):
        raise RunError(f"{source} should give a row for each of {len(chunk.ids)} images, not {list(values.shape)}.")
    return values


class Inference:
    """Carries out every phase that does not train, and the evaluation."""

    def __init__(self, benchmark: Benchmark, feed: Feed, frozen_path: FrozenPath, control: Control) -> None:
        self.benchmark, self.feed, self.frozen_path, self.control = benchmark, feed, frozen_path, control
        self.runtime = control.runtime
        # No larger than a training batch on one device, so it fits wherever training does and a signal waits no longer.
        self.chunk = min(256, max(32, feed.config.train.batch_size))
        # extractor -> chunk -> its features of those held-out images. A chunk stays with one rank for the whole run.
        self.cache: WeakKeyDictionary[nn.Module, dict[int, Tensor]] = WeakKeyDictionary()
        self.fixed = FixedFeatures(benchmark, feed, frozen_path, control)
        # The same by task, and whole on every rank, for the extractors that go through `fixed`.
        self.whole: WeakKeyDictionary[nn.Module, dict[int, Tensor]] = WeakKeyDictionary()

    def _chunks(self, ids: Ids, size: int | None = None) -> list[Ids]:
        size = size or self.chunk
        return [ids[start : start + size] for start in range(0, len(ids), size)]

    def held_out(self, method: Method, with_images: bool = True) -> Iterator[tuple[int, Ids, Tensor, Tensor | None]]:
        """This rank's (task, ids, images, frozen features) of the held-out images of all tasks so far.

        Unless `with_images`, the images are empty, and none is read whose features are known.
        """
        seen, extractors = self.benchmark.held_out[: method.task.index + 1], method.model.frozen_extractors()
        chunks = [(task, ids) for task, images in enumerate(seen) for ids in self._chunks(images)]
        whole = {part: self._whole(part, seen) for part in extractors if is_shared(part) or not with_images}
        own = range(self.runtime.rank, len(chunks), self.runtime.world_size)
        draws = (Draw(chunks[index][1] if with_images else chunks[index][1][:0]) for index in own)
        with closing(self.feed.images(self.benchmark.held_out_split, draws, False)) as fetched:
            for index, (_, images) in self.control.each(zip(own, fetched, strict=True)):
                blocks = [
                    whole[part][index].to(images.device) if part in whole else self._cached(part, index, images)
                    for part in extractors
                ]
                yield *chunks[index], images, torch.cat(blocks, dim=1) if blocks else None

    def _whole(self, extractor: nn.Module, seen: list[Ids]) -> list[Tensor]:
        """Its features of each chunk of these tasks' held-out images."""
        known = self.whole.setdefault(extractor, {})
        for task, ids in enumerate(seen):
            if task not in known:
                known[task] = self.fixed.of([extractor], self.benchmark.held_out_split, ids)
        return [rows for task in range(len(seen)) for rows in known[task].split(self.chunk)]

    def few_images(self, task: Task) -> Tensor:
        """Held-out images from across the task's classes. One rank may ask for them alone."""
        ids = self.benchmark.held_out[task.index]
        [(_, images)] = self.feed.images(self.benchmark.held_out_split, [Draw(ids[:: -(-len(ids) // 8)])], False)
        return images

    def _cached(self, extractor: nn.Module, chunk: int, images: Tensor) -> Tensor:
        known = self.cache.setdefault(extractor, {}) if self.runtime.tuned else {}
        if chunk not in known:
            known[chunk] = self.frozen_path.features([extractor])(images).cpu()
        return known[chunk].to(images.device)

    def evaluate(self, method: Method) -> Right:
        """For each of the method's scores, each task's numbers of images right at top-1 and at top-5."""
        return self.evaluation(method, np.empty(0, np.int64))[0]

    @torch.no_grad()
    def evaluation(self, method: Method, memory: Ids) -> tuple[Right, dict[str, float]]:
        """What `evaluate` gives, and `class_scores` from the same pass. The exemplars in `memory` give class means."""
        labels, tasks = self.benchmark.labels[self.benchmark.held_out_split], method.task.index + 1
        model, bounds, means = method.model, method.task.bounds, self._exemplar_means(method, memory)
        names = ["accuracy", "task_aware", *(["nearest_mean"] if means is not None else [])]
        tally = torch.zeros(len(names), method.task.seen_classes, device=self.runtime.device).long()
        right: dict[str, Tensor] = defaultdict(lambda: torch.zeros(tasks, 2, device=self.runtime.device).long())
        sound = torch.ones((), dtype=torch.bool, device=self.runtime.device)
        # A method's own `scores` may look at images that its model has no need of.
        with_images = model.needs_images() or type(method).scores is not Method.scores
        is_plain = type(method).scores is Method.scores and type(model).forward is Network.forward
        is_plain &= not (model._forward_hooks or model._forward_pre_hooks)
        for task, ids, images, frozen in self.held_out(method, with_images):
            # Not under autocast: bf16 has three digits, so its best scores often tie.
            features = model.features(images, frozen) if means is not None else None
            if is_plain and features is not None:  # which spares a second pass through the network
                scores = {"accuracy": model.classify(features)}
            else:
                scores = method.scores(images, frozen)
            truth = to_device(labels[ids].astype(np.int64), images.device)
            best = {name: values.float().topk(min(5, values.shape[1])).indices for name, values in scores.items()}
            within = scores["accuracy"][:, bounds[task] : bounds[task + 1]].argmax(1) + bounds[task]
            guesses = [best["accuracy"][:, 0], within]
            if means is not None and features is not None:
                guesses.append((F.normalize(features.float()) @ means.T).argmax(1))
            tally.index_add_(1, truth, (torch.stack(guesses) == truth).long())
            for name, values in scores.items():
                hits = best[name] == (task if name.endswith("_task") else truth[:, None])
                right[name][task] += torch.stack([hits[:, 0].sum(), hits.sum()])
                sound &= values.amax(1).isfinite().all()  # -inf may rule a class out, but not all of them
        with self.control.together():
            if not sound:
                raise RunError(
                    f"The model's scores after task {tasks} of {len(self.benchmark.tasks)} are not finite, so it has "
                    "no accuracy. Lower train.lr, or use train.precision=fp32, and start again in a new folder."
                )
        own = {name: counts.tolist() for name, counts in right.items()}, tally.tolist()
        shares, of_classes = zip(*gather_objects(own, self.runtime.host_group), strict=True)
        totals = {name: np.sum([share[name] for share in shares if share], axis=0).tolist() for name in shares[0]}
        scored = np.bincount(labels[np.concatenate(self.benchmark.held_out[:tasks])], minlength=bounds[tasks])
        trained = np.bincount(self.feed.labels[np.concatenate(self.benchmark.train[:tasks])], minlength=bounds[tasks])
        counts = dict(zip(names, np.sum(of_classes, axis=0), strict=True))
        return totals, class_scores(counts, scored, trained if method.config.protocol.imbalance else None)

    def _exemplar_means(self, method: Method, memory: Ids) -> Tensor | None:
        """Each class's mean of unit features, at unit length. None without features, or exemplars of every class."""
        model, means = method.model, list[Tensor]()
        remembered_classes = len(np.unique(self.feed.labels[memory]))
        if type(model).features is Network.features or remembered_classes < method.task.seen_classes:
            return None
        self.survey(Survey("means", memory, self._embedding(model), unit_mean, means.append))
        return means[0]

    def _embedding(self, model: Network) -> Callable[[Tensor], Tensor]:
        frozen = model.frozen_extractors()
        extract = self.frozen_path.features(frozen) if frozen else None
        return lambda images: model.features(images, extract(images) if extract else None)

    def _classes(
        self, samples: Ids, embed: Callable[[Tensor], Tensor], key: int | None = None
    ) -> Iterator[tuple[int, Ids, Tensor]]:
        """This rank's classes as (label, ids, features). With a `key`, images get the training augmentation."""
        classes = list(by_class(samples, self.feed.labels).items())[self.runtime.rank :: self.runtime.world_size]
        chunks = [(label, ids, chunk) for label, ids in classes for chunk in self._chunks(ids)]
        draws = (Draw(chunk, None if key is None else derive(key, chunk)[None]) for *_, chunk in chunks)
        parts = []
        with closing(self.feed.images("train", draws, key is not None)) as fetched:
            for (label, ids, _), (_, images) in self.control.each(zip(chunks, fetched, strict=True)):
                with self.runtime.autocast():
                    parts.append(embed(images).float())
                if sum(map(len, parts)) == len(ids):
                    yield label, ids, torch.cat(parts)
                    parts = []

    @torch.no_grad()
    def exemplars(self, method: Method, samples: Ids, count: int, key: int, phase: Herd) -> Ids:
        """Each class's best `count`, best first. Separate memories herd their own views, and take turns in the list."""
        memories, rule = method.config.protocol.memories, method.config.protocol.exemplars
        if rule == "random":
            return at_random(samples, self.feed.labels, count, memories, key)
        embed = phase.embed or self._embedding(method.model)
        chosen: dict[int, list[Ids]] = defaultdict(list)

        def rank_together(group: list[tuple[int, Ids, Tensor]]) -> None:
            if rule == "own":
                orders = [_own_choice(method, rows, label, count // memories, key) for label, _, rows in group]
            else:
                orders = herd([features for *_, features in group], count // memories) if group else []
            for (label, ids, _), order in zip(group, orders, strict=True):
                chosen[label].append(ids[order])
            group.clear()

        for memory in range(memories):
            group: list[tuple[int, Ids, Tensor]] = []
            views_key = make_key(key, memory) if phase.augmented or memories > 1 else None
            for found in self._classes(samples, embed, views_key):
                group.append(found)
                if len(group) * max(features.numel() for *_, features in group) >= HERDED_VALUES:
                    rank_together(group)
            rank_together(group)
        everyone = ChainMap(*gather_objects(dict(chosen), self.runtime.host_group))
        return np.concatenate([np.stack(everyone[label], axis=1).ravel() for label in sorted(everyone)])

    @torch.no_grad()
    def survey(self, survey: Survey) -> None:
        own = {label: survey.summarise(rows).cpu() for label, _, rows in self._classes(survey.samples, survey.embed)}
        everyone = ChainMap(*gather_objects(own, self.runtime.host_group))
        survey.store(torch.stack([everyone[label] for label in sorted(everyone)]).to(self.runtime.device))

    @torch.no_grad()
    def features(self, phase: Features) -> None:
        rows, device = self.fixed.of(phase.extractors, "train", phase.samples), self.runtime.device
        phase.store(rows.to(device), to_device(self.feed.labels[phase.samples].astype(np.int64), device))

    def _stream(
        self, chunks: list[Ids], key: int, augmented: bool = False, frozen: Sequence[nn.Module] = ()
    ) -> Iterator[Chunk]:
        """This rank's share of some chunks of training images. torch's generator is seeded for each."""
        own = range(self.runtime.rank, len(chunks), self.runtime.world_size)
        extract = self.frozen_path.features(frozen) if frozen else None
        draws = (Draw(chunks[index], derive(key, chunks[index])[None] if augmented else None) for index in own)
        with closing(self.feed.images("train", draws, augmented)) as fetched:
            for index, (draw, images) in self.control.each(zip(own, fetched, strict=True)):
                seed_torch(make_key(key, index), images.device)
                labels = to_device(self.feed.labels[draw.ids].astype(np.int64), images.device)
                yield Chunk(images, labels, draw.ids, extract(images) if extract else None)

    def statistics(self, method: Method, phase: Statistics, key: int) -> None:
        chunks = self._chunks(shuffled(key, phase.samples) if phase.augmented else phase.samples, phase.chunk_size)
        sums = Sums(phase.name, self.runtime.device)
        with differentiable(method, phase.name, phase.gradients) as parameters:
            for chunk in self._stream(chunks, key, phase.augmented, phase.frozen):
                chunk.parameters = parameters
                sums.add(phase.measure(chunk))
        seed_torch(key, self.runtime.device)  # so that whatever `store` draws is the same on every rank
        with torch.no_grad():
            phase.store(sums.of_all_ranks(self.runtime.host_group))

    @torch.no_grad()
    def score(self, method: Method, phase: Score, key: int) -> None:
        def right(chunk: Chunk) -> Tensor:
            return method.scores(chunk.images, chunk.frozen)["accuracy"].argmax(1) == chunk.labels

        sums, classes = Sums(phase.name, self.runtime.device), method.task.seen_classes
        for chunk in self._stream(self._chunks(phase.samples), key, frozen=method.model.frozen_extractors()):
            terms = _one_row_each(f"Score {phase.name!r}", (phase.terms or right)(chunk), chunk)
            sums.add({"terms": terms.double().view(len(chunk.ids)) @ F.one_hot(chunk.labels, classes).double()})
        totals = sums.of_all_ranks(self.runtime.host_group)["terms"].cpu().numpy()
        counts = np.bincount(self.feed.labels[phase.samples], minlength=classes)
        means = totals[counts > 0] / counts[counts > 0]
        phase.value = float(means.mean() if phase.by_class else totals.sum() / counts.sum())

    @torch.no_grad()
    def exemplar_values(self, method: Method, ids: Ids, key: int) -> Stored:
        """A row for each of `ids`, on the CPU of every rank."""
        if not method.stores_values:
            return {}
        chunks, own = self._chunks(ids), []
        for chunk in self._stream(chunks, key, frozen=method.model.frozen_extractors()):
            found = method.exemplar_values(chunk).items()
            own.append({name: _one_row_each("exemplar_values", rows, chunk).cpu().clone() for name, rows in found})
        shares = gather_objects(own, self.runtime.host_group)
        parts = [shares[index % len(shares)][index // len(shares)] for index in range(len(chunks))]
        return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}
