"""Sets a run against training from scratch and a stock network, on the same labels and split."""

import statistics

from tf_ssl.core.budget import Budget
from tf_ssl.core.messages import log
from tf_ssl.methods.table import FROZEN
from tf_ssl.networks.pretrained import Unavailable
from tf_ssl.runs import directory, request
from tf_ssl.runs.config import config_of
from tf_ssl.runs.finished import Run
from tf_ssl.tasks import defaults, initial_encoder
from tf_ssl.workflows import linear_probes
from tf_ssl.workflows.candidates import Candidate, FrozenEncoder
from tf_ssl.workflows.finetune import FineTuning
from tf_ssl.workflows.labels import LabeledSplits
from tf_ssl.workflows.protocol_settings import EvaluateConfig
from tf_ssl.workflows.selection import RUN, SCRATCH, STOCK, Comparison, Selection

PROBE, TUNED, WITH_SLA = "linear probe", "fine-tuned", "fine-tuned with SLA"
_FEWEST_SECONDS = 3.0  # of training, for a candidate to be worth its start-up
_SECONDS_TO_FINISH = 8.0  # for saving the winner and the report


def compare(
    run: Run,
    labels: LabeledSplits,
    side: int,
    config: EvaluateConfig,
    tuning: FineTuning,
    budget: Budget,
) -> Comparison:
    """`side` is that of a typical image."""
    rounds = _by_label_count(_with_fewer_scored(labels, config.most_scored), config)
    encoders, notes = _encoders(run, config, side, tuning.devices.on_gpu)
    selection, heads, probing = Selection(rounds[0]), {}, Budget()
    for each in rounds:
        for family in (family for family in (STOCK, RUN) if family in encoders):
            head, penalty = linear_probes.logistic_head(encoders[family], each)
            heads[family, len(each.train)] = head
            probe = Candidate.linear(encoders[family], head, each, penalty=penalty)
            selection.add(family, PROBE, each, probe)

    ways = [way for way in [(SCRATCH, ""), (RUN, TUNED), (STOCK, TUNED)] if way[0] in encoders]
    if not labels.is_multi_label and (run.config.is_sound or run.config.height == run.config.width):
        ways.append((RUN if RUN in encoders else STOCK, WITH_SLA))
    budget, cut_short = budget.reserving(_SECONDS_TO_FINISH), []
    guess, overheads = min(probing.spent / 2, 20) + 3, list[float]()  # to start and score each
    for number, each in enumerate(rounds):
        overhead = statistics.mean(overheads or [guess])
        seconds = _seconds_to_train(
            budget.left / len(ways), overhead, len(rounds) - number, not number
        )
        if not seconds:
            notes.append(f"There was no time to train anything on {len(each.train):,} labels.")
            continue
        for family, way in ways:
            turn, start = Budget(), heads.get((family, len(each.train)))
            recipe = tuning.usual_recipe(encoders[family], each, sla=way == WITH_SLA)
            trained = tuning.train(encoders[family], each, recipe, start, seconds)
            selection.add(family, way, each, trained)
            overheads.append(max(turn.spent - trained.reported["seconds"], 0))
            if not number and (steps := trained.reported["steps"]) < recipe.steps / 2:
                name = ", ".join(filter(None, (family, way)))
                cut_short.append(f"{name} ({steps:,} of {recipe.steps:,})")
    if cut_short:
        notes.append(f"More `minutes` would give more steps to: {'; '.join(cut_short)}.")
    about = {family: encoder.description for family, encoder in encoders.items()}
    return selection.finalize({"encoders": about, "notes": notes})


def _seconds_to_train(left: float, overhead: float, rounds: int, is_first: bool) -> float:
    """Shares the seconds `left` to one candidate among its `rounds`. Returns this round's, or 0.

    The winner is chosen in the first round, which therefore always runs and counts double.
    """
    rounds = max(min(rounds, int(left / (overhead + _FEWEST_SECONDS))), is_first)
    share = (1 + is_first) / max(rounds + is_first, 1)
    return max((left - rounds * overhead) * share, _FEWEST_SECONDS) if rounds else 0.0


def _with_fewer_scored(labels: LabeledSplits, most: int) -> LabeledSplits:
    test = labels.test.sample(most, labels.seed)
    is_apart = labels.test is not labels.validation
    validation = labels.validation.sample(most // 2, labels.seed) if is_apart else test
    return labels._replace(validation=validation, test=test)


def _by_label_count(labels: LabeledSplits, config: EvaluateConfig) -> list[LabeledSplits]:
    """Returns the labels at each of their numbers, the most first."""
    labels = labels.limited(None, config.label_fraction)
    fewer = [count for count in (100, 10, 3, 1) if 2 * count <= labels.typical_class_size][:2]
    rounds = {
        len(each.train): each for each in map(labels.limited, config.per_class or [None, *fewer])
    }
    return [rounds[size] for size in sorted(rounds, reverse=True)]


def _encoders(
    run: Run, config: EvaluateConfig, side: int, on_gpu: bool
) -> tuple[dict[str, FrozenEncoder], list[str]]:
    own, encoders, notes = run.config, {RUN: FrozenEncoder.of(run)}, []

    def other(name: str, size: int | None) -> FrozenEncoder:
        new = own.replace(encoder=name, image_size=size, image_width=None, given=frozenset())
        spec = initial_encoder.with_input(new, side, on_gpu)[0].input
        is_alike = spec.image_size == own.image_size and not own.image_width
        return FrozenEncoder(name, own.input if is_alike else spec, own)

    weights = "published" if own.method == FROZEN else own.encoder_spec.weights
    if not weights:
        encoders[SCRATCH] = FrozenEncoder(own.encoder, own.input, own)
    else:  # a large network learns little from a few labels: no fair start
        encoders[SCRATCH] = other(
            defaults.with_encoder(config_of({}), side, 0, on_gpu).encoder, None
        )
    stock, size = config.stock, config.stock_size
    if "stock" not in config.given and weights == "published":
        is_unchanged = run.summary["weights_of_step"] == 0 and size in (None, own.image_size)
        if is_unchanged or own.method == FROZEN:
            encoders[STOCK] = encoders.pop(RUN)
            return encoders, [
                "Pretraining did not improve on the stock network, so the run holds just that."
            ]
        stock, size = str(run.path / directory.START_ENCODER), size or own.image_size
    if stock != "none":
        try:
            encoder = other(request.with_encoder_file({"encoder": stock})["encoder"], size)
            log.info(f"The stock network is {encoder.description}.")  # which fetches it
            encoders[STOCK] = encoder
        except Unavailable as error:
            notes.append(f"The stock network is left out. {error}")
    return encoders, notes
