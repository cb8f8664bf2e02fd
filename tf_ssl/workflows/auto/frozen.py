"""The default of `auto`: pretrained networks as they are, and a head that learns from the pool.

Each call with other labels, another pool or more time is a new round, which adds a classifier.
"""

import functools
import shutil
from operator import or_

import numpy as np

from tf_ssl.analysis.familiarity import Familiar
from tf_ssl.core.budget import Budget
from tf_ssl.core.errors import UsageError
from tf_ssl.core.messages import log, report_left_out, report_skipped
from tf_ssl.core.settings import as_command
from tf_ssl.data import cache, sources, splits
from tf_ssl.data.dataset import Dataset
from tf_ssl.data.decoders import kinds
from tf_ssl.data.groups import Groups
from tf_ssl.data.leaks import TrainedOn
from tf_ssl.data.listing import Source, Split, digest
from tf_ssl.data.sampling import rank_in_class
from tf_ssl.data.spec import ReadingSettings
from tf_ssl.evaluation import calibration, metrics
from tf_ssl.methods.table import FROZEN
from tf_ssl.networks.published.whisper import BANDS
from tf_ssl.report import pictures, reporting
from tf_ssl.runs import directory, manifest, models, request
from tf_ssl.runs.config import FrozenConfig, config_of
from tf_ssl.runs.finished import StoredClassifier
from tf_ssl.serving.metadata import Metadata
from tf_ssl.tasks.imbalance import is_skewed
from tf_ssl.training import processor
from tf_ssl.training.devices import Devices
from tf_ssl.workflows.auto import estimate, heads, labelling, networks
from tf_ssl.workflows.auto.embedding import Embedded, Embedder, Pool
from tf_ssl.workflows.auto.estimate import Labels
from tf_ssl.workflows.auto.networks import Network
from tf_ssl.workflows.auto.settings import AutoConfig

_SMALL, _LARGE = 192, 256  # pixels
_LARGE_PER_MINUTE = 170  # images that an AVX2 core embeds, with time left over for all else
_AMPLE = 1500  # images, beyond which a closer look gains more than a larger pool does
_MOST_PER_MINUTE = 1000, 50_000  # labelled images that are decoded; more could never be embedded
_MOST_SCORED, _SAMPLE = 1000, 64
# Fitting, and then exporting, take about this many times as long as building the networks.
_TO_FIT, _TO_EXPORT = 2.0, 9.0
_FOR_BYOL = 0.5  # share of the time, on sound
_DECISIVE = "data", "labeled", "group_by", "minutes"  # the settings that a new round can change
_EARLY = "early"  # the protocol of the classifier that stands in while the pool is embedded


class Round:
    """Making one reads the labels, and writes nothing."""

    def __init__(
        self, asked: request.Request, call: AutoConfig, labeled: Source, devices: Devices
    ) -> None:
        self.asked, self.call, self.run_dir, self._source = asked, call, asked.run_dir, labeled
        own = {"method": FROZEN, "run_dir": asked.run_dir, "precision": devices.fastest_precision}
        config: FrozenConfig = asked.config
        train = labeled.splits["train"]
        self.pool = sources.open_source(call.data).splits["train"] if call.labeled else train
        if not asked.stored:
            kind = kinds.settings_for(labeled, call.channels)
            count = self.pool.size + train.size * bool(call.labeled)
            size = {"image_size": _side(count, call.minutes_to_fit, devices)}
            fixed = {"image_size": BANDS} if kind.get("seconds") else {}
            config = config_of(size | asked.given | own | kind | fixed)
        config = config.replace(data=call.data, labeled=call.labeled, minutes=call.minutes)
        most = round(_MOST_PER_MINUTE[devices.on_gpu] * max(call.minutes, 2))
        fewer = _with_fewer(labeled, most, config.seed)
        self.data = sources.read(fewer, config.input, ReadingSettings.pick(config))
        if any(train.class_names) and not self.data.class_names and call.labeled:
            raise UsageError(f"{self.data.name} has readable images of one class or none.")
        self.config = config.replace(**self.data.spec.as_dict())
        self.has_more_labels = fewer.splits["train"].size < sum(map(bool, train.class_names))
        if not call.labeled:
            is_unlabeled = [not (name and self.data.class_names) for name in train.class_names]
            self.pool = train.part(np.flatnonzero(is_unlabeled))
        self.earlier = directory.read_summary(self.run_dir) or {}
        held = [each.identity for each in self.data.splits.values()]
        files = [(name, self.pool.stamp(row)) for row, name in enumerate(self.pool.names)]
        chosen = [v for k, v in request.absolute(self.config.as_dict()).items() if k in _DECISIVE]
        rest = self.data.class_names, files, chosen, self.run_dir.resolve(), call.to_label
        self.inputs = f"{digest(b''.join(held) + ascii(rest).encode()):016x}"

    @property
    def is_done(self) -> bool:
        return self.earlier.get("inputs") == self.inputs

    def stored_network(self) -> Network:
        return Network(self.config, lambda: models.load(self.run_dir / directory.ENCODER))

    def run(self, budget: Budget) -> Network:
        """Returns the run's network, which may be loaded already."""
        if is_new := not (self.config.features_key and self.earlier):
            options, seconds = networks.published(self.config)
            self._write_config(options[0].config)
            if (
                self.config.is_sound
                and np.bincount(self.data.splits["train"].labels + 1)[1:].max(initial=0) > 1
            ):
                options.append(networks.from_scratch(self.config, _FOR_BYOL * budget.left))
        else:
            options, seconds = [self.stored_network()], self.earlier["seconds_to_build"]
        budget = budget.reserving(seconds * (_TO_FIT + _TO_EXPORT * (self.call.format != "none")))
        log.info(f"Encoder:   {options[0].config.encoder}, at {self.config.image_size} pixels")
        log.info(f"Run:       {self.run_dir}")
        embedder, labels, probes = self._embed_labels(options, budget)
        self.summary = {name: self.earlier.get(name) for name in ("megabytes", "milliseconds")}
        self.summary |= {"seconds_to_build": seconds, "weights_of_step": 0}
        self.config = (network := embedder.network).config
        if is_new:
            self._start_run(network)
        earlier = self._earlier_labels()
        if labels and is_new and self.pool.size >= _SAMPLE:
            no_pool = Pool(labels.train.only(np.zeros(len(labels.train), bool)))
            self._keep(labels, no_pool, earlier, probes, embedder, _EARLY)
            log.info(f"A first classifier is ready in {self.run_dir}. The pool will improve it.")

        cache.forget_deleted(sources.path_of(self.config.data), self.config, ())
        test = labels.test.parts[0] if labels else self.data.splits["train"][:0]
        groups = Groups(labels.groups.rule if labels else "none", self.data.class_names, (), True)
        pool = embedder.pool(self.pool, test, groups, budget)
        report_skipped([each for each in embedder.skipped if each not in self.data.skipped])
        # Copies of one image would be each other's only neighbours.
        digests, first = np.unique(pool.images.digests, return_index=True)
        first = first[~np.isin(digests, labels.train.digests)] if labels else first
        pool = pool._replace(images=pool.images.only(np.isin(np.arange(len(pool.images)), first)))
        self._keep(labels, pool, earlier, probes, embedder, "auto")
        return network

    def _embed_labels(
        self, options: list[Network], budget: Budget
    ) -> tuple[Embedder, Labels | None, dict[str, float]]:
        """Keeps the first network, unless another's probe is clearly better. Gives the scores."""
        if not self.data.class_names:
            return Embedder(options[0]), None, {}
        sets, held, groups = _trained_and_scored(self.data, self.config)
        embedder = Embedder(options[0])
        embedder.is_cut_short = self.has_more_labels
        train = embedder.labeled(sets, budget.reserving(budget.left * (1 - 0.75 / len(options))))
        folds = heads.folds_of(train.parts[0], groups, self.config.seed)
        is_balanced = is_skewed(np.bincount(self.data.splits["train"].labels))
        labels = Labels(train, train, folds, self.data.class_names, groups, is_balanced)
        scores = {}
        if len(options) > 1 and folds:
            by_name, truth = {x.config.encoder: x for x in options[::-1]}, train.labels
            features = {k: np.vstack([*map(x.features, train.parts)]) for k, x in by_name.items()}
            logits = {
                name: heads.probed(features[name], each.config.kinds, truth, folds)
                for name, each in by_name.items()
            }
            truth = truth[heads.scored_in(folds)]
            scores = {k: metrics.METRICS[labels.metric](x, truth) for k, x in logits.items()}
            embedder.network = by_name[name := heads.chosen(logits, truth, labels.metric)]
            train = Embedded(train.parts, features[name])
        a_third = budget.reserving(2 / 3 * budget.left)
        test = embedder.scored(held.sample(_MOST_SCORED, self.config.seed), a_third)
        return embedder, labels._replace(train=train, test=test), scores

    def _start_run(self, network: Network) -> None:
        for name in ("classifiers", "evaluations", "pictures"):  # of a call that died
            shutil.rmtree(self.run_dir / name, ignore_errors=True)
        models.save(network.model, self.run_dir / directory.ENCODER)
        self.summary["megabytes"] = models.megabytes(network.model)
        self.summary["milliseconds"] = network.batched.milliseconds()

    def _write_config(self, config: FrozenConfig) -> None:
        settings, requested = map(request.absolute, (config.as_dict(), self.asked.given))
        directory.write_config(self.run_dir, settings, requested, self.data.class_names)

    def _earlier_labels(self) -> np.ndarray:
        folder = self.run_dir / "classifiers" / str(self.earlier.get("classifier"))
        return manifest.read_trained_on(folder / directory.TRAINED_ON).digests

    def _keep(
        self,
        labels: Labels | None,
        pool: Pool,
        earlier: np.ndarray,
        probes: dict[str, float],
        embedder: Embedder,
        protocol: str,
    ) -> None:
        """Leaves a finished run. Only a whole round records its `inputs`."""
        run_dir, summary, is_whole = self.run_dir, self.summary, protocol != _EARLY
        given = {name: getattr(self.call, name) for name in sorted(self.call.given - {"run_dir"})}
        summary |= {
            "images_trained_on": len(labels.train) if labels else 0,
            "unlabelled_images": len(pool.images),
            "has_up": pool.has_up,
            "skipped": list({x["path"]: x for x in self.data.skipped + embedder.skipped}.values()),
            "command": as_command("auto", request.absolute(given)),
            "inputs": self.inputs if is_whole else None,
            "verdict": "The images have no labels yet, so there is no classifier.",
            "classifier": None,
        }
        self._write_config(self.config)
        head = None
        if labels:
            counts = len(labels.train), len(pool.images)
            log.info("Fitting to {:,} labelled and {:,} unlabelled images.".format(*counts))
            proposed = labelling.proposed_in(run_dir)
            fitted = estimate.fit(labels, pool, self.config.kinds, earlier, proposed)
            for path in run_dir.glob(f"*/{_EARLY}-*"):
                shutil.rmtree(path) if path.is_dir() else path.unlink()
            self._add_classifier(labels, pool, fitted, probes, protocol, embedder.is_cut_short)
            head = fitted.head
        if is_whole:
            again = request.absolute(given | {"labeled": None})
            again |= {"labeled": labelling.next_table(run_dir), "run_dir": run_dir.absolute()}
            known = [each.labeled().digests for each in self.data.splits.values()]
            is_open = ~np.isin(pool.images.digests, np.concatenate(known))
            summary["proposed"] = labelling.write_page(
                run_dir,
                self._source,
                pool.images.only(is_open),
                head,
                self.data.class_names,
                self.call,
                as_command("auto", again),
            )
        reporting.write(run_dir, summary)
        directory.finish(run_dir, summary)

    def _add_classifier(
        self,
        labels: Labels,
        pool: Pool,
        fitted: estimate.Fitted,
        probes: dict[str, float],
        protocol: str,
        is_cut_short: bool,
    ) -> None:
        names, source = labels.class_names, sources.lasting_name(self.data.name)
        description = f"auto's classifier, by {fitted.name}"
        about = Metadata(description, names, "accuracy", {"accuracy": fitted.calibration}, source)
        record = functools.reduce(or_, (TrainedOn.of(x, labels.groups) for x in labels.train.parts))
        familiar = Familiar.fit(np.concatenate([labels.train.features, pool.images.features]))
        stored = StoredClassifier(self.run_dir, about, self.config.input, is_default=True)
        kept = models.add_classifier(fitted.head, stored, record, protocol, familiar)
        verdict = "With one image of each class and no test/, no accuracy can be estimated."
        self.summary |= {"classifier": kept, "verdict": verdict}
        if not (scored := fitted.scored):
            return
        result = estimate.result(labels, fitted, probes)
        result |= {"classifier": kept, "data": source}
        note = "The time ran out before every image was used. Run it again with more `minutes`."
        result["notes"] += [note] * is_cut_short
        self.summary["verdict"] = result["verdict"]
        logits = fitted.logits[fitted.name] / about.temperature
        shown = pictures.errors(
            scored, scored.labels, calibration.probabilities(logits, False), names
        )
        if labels.folds:
            first = labels.train.parts[0]
            features = labels.train.features[: len(first)]
            suspects = heads.suspects(first, features, self.config.kinds, labels.folds)
            shown |= pictures.suspects(*suspects[:3], names)
        with directory.adding_evaluation(self.run_dir, protocol, result) as name:
            reporting.keep_pictures(self.run_dir, name, shown)


def _side(images: int, minutes: float, devices: Devices) -> int:
    has_time = min(images, _AMPLE) <= _LARGE_PER_MINUTE * minutes * processor.relative_speed()
    return _LARGE if devices.on_gpu or has_time else _SMALL


def _with_fewer(source: Source, most: int, seed: int) -> Source:
    """Keeps the labelled images, and at most `most` of a split, in their classes' proportions.

    Of a source without classes it keeps a sample, from which any ranges are fitted.
    """
    if len(set((train := source.splits["train"]).class_names) - {None}) < 2:
        rows = np.random.default_rng(seed).permutation(train.size)[:_SAMPLE]
        return source._replace(splits={"train": train.part(rows)})
    kept: dict[str, Split] = {}
    for name, split in source.splits.items():
        rows = np.flatnonzero([*map(bool, split.class_names)])
        if len(rows) > most:
            labels = np.unique(np.array(split.class_names)[rows], return_inverse=True)[1]
            quota = np.maximum(np.bincount(labels) * most / len(rows), 2)
            rows = rows[rank_in_class(labels, np.random.default_rng(seed)) < quota[labels]]
        kept[name] = split if len(rows) == split.size else split.part(rows)
    return source._replace(splits=kept)


def _trained_and_scored(
    data: sources.Decoded, config: FrozenConfig
) -> tuple[list[Dataset], Dataset, Groups]:
    """Every label is trained on, but those of test/; or of val/, if there is no test/."""
    groups, train = Groups(config.group_by, data.class_names), data.splits["train"]
    if not any(images.labeled() for name, images in data.splits.items() if name != "train"):
        return [train], train[:0], groups
    own = splits.partition(data, splits.SHARE_OF_FEW_LABELS, config.seed, groups)
    if own.only_copies:
        raise UsageError(f"Every held-out image of {data.name} is a copy of a training image.")
    report_left_out(len(own.copies), own.related, data.unknown_classes)
    held = own.test or own.validation
    more = filter(None, [own.test and splits.apart_from(own.validation, held, own.groups)])
    return [train, *more], held, own.groups
