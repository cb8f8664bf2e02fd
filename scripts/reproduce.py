"""Rebuilds one of the papers' tables over several seeds, and prints mean and spread.

  python scripts/reproduce.py methods --data=tfds:cifar10 [--reduced] [-- MORE TRAIN FLAGS]

Run it again after an interruption: runs resume, scores are kept, and tables share them.
"""

import argparse
import concurrent.futures
import hashlib
import json
import statistics
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from tf_ssl.augment.settings import ViewSettings
from tf_ssl.augment.transform_sets import SETS
from tf_ssl.cli import command_line
from tf_ssl.core.settings import as_flags
from tf_ssl.runs import config as configs

FLAGS = Path(__file__).resolve().parents[1] / "flags"
REDUCED = {
    "encoder": "resnet8",
    "per_class": 100,
    "steps": 600,
    "batch_size": 32,
    "evaluations": 1,
}

Values = dict[str, Any]


class Cell(NamedTuple):
    """One figure: a score from each seed's summary, or from `tf_ssl.evaluate`."""

    changes: Values  # to the recipe; None leaves a setting to its default
    score: str = "accuracy"
    evaluate: tuple[str, ...] = ()
    ensemble: bool = False  # of all the seeds' runs


class Table(NamedTuple):
    recipe: str
    rows: dict[str, dict[str, Cell]]
    reduced: Values = REDUCED
    reduced_recipe: str | None = None


def beside_baseline(**changes: Any) -> dict[str, Cell]:
    heads = {head.upper(): Cell({"method": "sla", **changes}, head) for head in ("si", "sd", "ag")}
    return {"Supervised": Cell({"method": "supervised", **changes}), **heads}


def _methods() -> dict[str, dict[str, Cell]]:
    # Every seed gets the same images, or an ensemble would have seen more than its members.
    def cell(method: str, *args: Any, **kwargs: Any) -> Cell:
        return Cell({"method": method, "split_seed": 0}, *args, **kwargs)

    cells = {
        "Supervised": cell("supervised"),
        "DA": cell("da"),
        "MT": cell("mt"),
        **{f"SLA+{head.upper()}": cell("sla", head) for head in ("si", "sd", "ag")},
        "Ten-crop": cell("supervised", evaluate=("--ten_crop",)),
        "Ensemble": cell("supervised", ensemble=True),
        "Ensemble of SLA+AG": cell("sla", evaluate=("--head=ag",), ensemble=True),
    }
    return {name: {"Accuracy": each} for name, each in cells.items()}


def _pretrained_rows(**changes: Values) -> dict[str, dict[str, Cell]]:
    """Returns a row for each method under each named change, scored by linear evaluation."""
    linear = ("--protocol=linear",)
    return {
        name.replace("_", " "): {
            title: Cell({"method": title.lower(), **change}, evaluate=linear)
            for title in _PRETRAINING
        }
        for name, change in changes.items()
    }


def _semi_supervised(fraction: float) -> dict[str, Cell]:
    flags = ("--protocol=finetune", f"--label_fraction={fraction}")
    return {title: Cell({"method": title.lower()}, evaluate=flags) for title in _PRETRAINING}


def _episodes(**changes: Any) -> dict[str, Cell]:
    return {
        f"{shots}-shot{title}": Cell(
            changes | {"transforms": transforms},
            evaluate=("--protocol=fewshot", f"--shots={shots}"),
        )
        for shots in (1, 5)
        for title, transforms in (("", "0"), (", SLA", "rotation"))
    }


def _probed(views: Values) -> dict[str, Cell]:
    return {score: Cell(views, score) for score in ("knn", "few_label")}


_PRETRAINING = ("BYOL", "SimCLR")
_CROPS_ONLY = {"flip": 0.0, "jitter": 0.0, "gray": 0.0, "blur": 0.0, "solarize": 0.0}

TABLES = {
    "byol_simclr": Table(
        "byol_cifar10.cfg",
        _pretrained_rows(Linear={})
        | {f"Fine-tuned, {share:.0%} of labels": _semi_supervised(share) for share in (0.01, 0.1)},
        {},
        "byol_cifar10_cpu.cfg",
    ),
    "robustness": Table(
        "byol_cifar10.cfg",
        # As in the paper, the gradients of small batches are averaged, and nothing else changes.
        _pretrained_rows(
            Full_recipe={}, An_eighth_of_the_batch={"accumulate": 8}, Crops_only=_CROPS_ONLY
        ),
        {},
        "byol_cifar10_cpu.cfg",
    ),
    "few_shot": Table(
        "metaoptnet_cifar_fs.cfg",
        {
            "ProtoNet": _episodes(method="protonet"),
            "Ridge": _episodes(method="metaoptnet", solver="ridge"),
            "SVM": _episodes(method="metaoptnet", solver="svm"),
        },
        {},
        "protonet_cifar_fs_cpu.cfg",
    ),
    "long_tail": Table(
        "sla_cifar10_long_tail.cfg",
        {
            "Baseline": beside_baseline(balance="none"),
            "Class-balanced": beside_baseline(balance="weights"),
            "LDAM-DRW": beside_baseline(balance="ldam_drw"),
        },
        # After the paper's drop by 100, so short a run learns too little from the late weights.
        REDUCED | {"per_class": None, "steps": 3000, "batch_size": 64, "drop_factors": (0.1,)},
    ),
    "policy": Table(
        "",  # give --recipe, a file that tf_ssl.tune has written
        {
            "The paper's views": _probed(ViewSettings().as_dict()),
            "The default": _probed(dict.fromkeys(ViewSettings().as_dict())),
            "The recipe's": _probed({}),
        },
        {},
    ),
    "methods": Table("sla_cifar10.cfg", _methods()),
    "transforms": Table(
        "sla_cifar10.cfg", {name: beside_baseline(transforms=name) for name in SETS}
    ),
    "per_class": Table(
        "sla_cifar100.cfg", {str(n): beside_baseline(per_class=n) for n in (25, 50, 100, 250)}
    ),
    "augmentation": Table(
        "sla_cifar10_wrn.cfg",
        {
            "Crop and flip": beside_baseline(),
            "Cutout": beside_baseline(cutout=16),
            "CutMix": beside_baseline(cutmix=0.5),
            "AutoAugment": beside_baseline(autoaugment=True, cutout=16),
        },
    ),
    "equal_compute": Table(
        "sla_cifar10.cfg",
        {
            "Equal steps": beside_baseline(),
            "Four times the steps": {"Supervised": Cell({"method": "supervised", "times": 4})},
        },
        REDUCED | {"steps": 3000, "batch_size": 64},
    ),
}


def parse_train_flags(flags: list[str]) -> Values:
    return command_line.parse(flags, configs.all_groups(), "")


def train_flags(base: Values, changes: Values, seed: int) -> tuple[str, ...]:
    """Returns a run's flags in a fixed form, without those that its method does not read."""
    values: Values = {"method": "byol", "transforms": "rotation", "seed": seed, "split_seed": seed}
    values = {k: v for k, v in (values | base | changes).items() if v is not None}
    for length in set(configs.LENGTHS) & set(values):
        values[length] *= values.get("times", 1)
    values = configs.without_overridden(values, typed=changes)
    read = sorted(set(values) & configs.names_read_by(values["method"]))
    return tuple(as_flags({name: values[name] for name in read}))


def kept(out: Path, flags: tuple[str, ...]) -> Path:
    return out / hashlib.sha256(json.dumps(flags).encode()).hexdigest()[:12]


def train(out: Path, flags: tuple[str, ...]) -> None:
    folder = kept(out, flags)
    if not (folder / "summary.json").exists():
        print(f"Training {folder}", file=sys.stderr)
        command = [sys.executable, "-m", "tf_ssl.train", *flags, f"--run_dir={folder}"]
        with folder.with_suffix(".log").open("a") as log:
            subprocess.run(command, stdout=log, stderr=log)
    if not (folder / "summary.json").exists() or read(folder / "summary.json")["diverged_at_step"]:
        sys.exit(f"A run failed: see {folder.with_suffix('.log')}")


def evaluate(out: Path, flags: tuple[str, ...]) -> float:
    path = kept(out, flags).with_suffix(".json")
    if not path.exists():
        command = [sys.executable, "-m", "tf_ssl.evaluate", *flags, "--json"]
        path.write_bytes(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    return read(path)["score"]


def read(path: Path) -> Values:
    return json.loads(path.read_bytes())


def scores(cell: Cell, folders: list[Path], out: Path, base: Values) -> list[float]:
    if not (cell.evaluate or cell.ensemble):
        return [read(folder / "summary.json")["after"][cell.score] for folder in folders]
    scored = as_flags(
        {k: base[k] for k in ("data", "class_split") if base.get(k, "auto") != "auto"}
    )
    groups = [folders] if cell.ensemble else [[folder] for folder in folders]
    return [
        evaluate(out, (*scored, *cell.evaluate, *(f"--run_dir={f}" for f in group)))
        for group in groups
    ]


def print_table(table: Table, scores_of: Callable[[Cell], list[float]]) -> None:
    def text(cell: Cell | None) -> str:
        percents = [100 * score for score in scores_of(cell)] if cell else []
        spread = f" ± {statistics.stdev(percents):.1f}" if len(percents) > 1 else ""
        return f"{statistics.mean(percents):.1f}{spread}" if percents else ""

    columns = list(next(iter(table.rows.values())))
    print("| | " + " | ".join(columns) + " |\n|---|" + "---|" * len(columns))
    for name, row in table.rows.items():
        print(f"| {name} | " + " | ".join(text(row.get(column)) for column in columns) + " |")


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("table", choices=TABLES)
    parser.add_argument("--data", required=True, help="a source with a labelled test split")
    parser.add_argument("--recipe", type=Path, help="a flag file, in place of the table's own")
    parser.add_argument("--reduced", action="store_true", help="ResNet-8, a subset, a short run")
    parser.add_argument("--seeds", type=int, default=4)
    parser.add_argument("--jobs", type=int, default=1, help="runs at a time")
    parser.add_argument("--out", type=Path, default=Path("runs/reproduce"))
    cut = arguments.index("--") if "--" in arguments else len(arguments)
    options, table_flags = parser.parse_args(arguments[:cut]), arguments[cut + 1 :]
    table, out = TABLES[options.table], options.out

    recipe = (options.reduced and table.reduced_recipe) or table.recipe
    if not (recipe or options.recipe):
        parser.error(f"{options.table} needs --recipe")
    base = parse_train_flags([f"--flagfile={options.recipe or FLAGS / recipe}"])
    for changes in (table.reduced if options.reduced else {}, parse_train_flags(table_flags)):
        base = configs.without_overridden(base | changes, typed=changes)
    if not set(base) & set(configs.LENGTHS):
        parser.error("the recipe has no length: give one, as in `-- --steps=3000`")
    base["data"] = options.data

    def runs(cell: Cell) -> list[tuple[str, ...]]:
        return [train_flags(base, cell.changes, seed) for seed in range(options.seeds)]

    out.mkdir(parents=True, exist_ok=True)
    cells = [cell for row in table.rows.values() for cell in row.values()]
    with concurrent.futures.ThreadPoolExecutor(options.jobs) as pool:
        every_run = dict.fromkeys(flags for cell in cells for flags in runs(cell))
        list(pool.map(lambda flags: train(out, flags), every_run))
        folders = ([kept(out, flags) for flags in runs(cell)] for cell in cells)
        results = list(pool.map(lambda c, f: scores(c, f, out, base), cells, folders))
    print_table(table, lambda cell: results[cells.index(cell)])
    return 0


if __name__ == "__main__":
    command_line.run(main)
