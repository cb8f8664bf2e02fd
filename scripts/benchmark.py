"""Times tf_ssl against lightly and PyTorch, in turns, on the same cores and data. Linux only.

  python -m venv PEERS && PEERS/bin/pip install -r scripts/sides/requirements.txt
  python scripts/benchmark.py --data=CIFAR10/test --peers=PEERS/bin/python [--json]

Short trials first find each peer's fastest settings. They are kept in --out. The peer's memory
is the least of any setting. The share of the peak counts every convolution as a direct sum. On a
GPU without TensorFlow, --ours=ours_on_jax times scripts/train_jax.py.
"""

import argparse
import json
import statistics
import sys
from pathlib import Path

import numpy as np
from PIL import Image
from sides import launch, plain_folder
from sides.launch import Values

from tf_ssl.augment.settings import WHOLE_IMAGE
from tf_ssl.cli import command_line
from tf_ssl.runs import config as configs

FLAGS = Path(__file__).resolve().parents[1] / "flags"
PHOTOS = "byol_resnet18_photos"
CASES: dict[str, Values] = {
    "byol_resnet8": {},
    "byol_resnet32": {"encoder": "resnet32"},
    "byol_resnet18": {"encoder": "resnet18", "batch_size": 64},
    PHOTOS: {"encoder": "resnet18", "image_size": 128, "view_size": 128, "batch_size": 32},
    "simclr_resnet8": {"method": "simclr", "projection_size": 128, "temperature": 0.2},
    "sla_resnet32": {"method": "sla", "encoder": "resnet32", "batch_size": 64} | WHOLE_IMAGE,
}


def large_photos(data: Path, folder: Path, count: int = 1024) -> Path:
    """Writes JPEG files of 1,600 x 1,200 pixels, each a mosaic of the images in `data`."""
    if not (folder / "all" / f"{count - 1}.jpg").exists():
        (folder / "all").mkdir(parents=True, exist_ok=True)
        images, rng = plain_folder.read(data)[0], np.random.default_rng(0)
        for i in range(count):
            mosaic = np.vstack([np.hstack([*rng.choice(images, 16)]) for _ in range(12)])
            Image.fromarray(mosaic).resize((1600, 1200)).save(
                folder / "all" / f"{i}.jpg", quality=90
            )
    return folder


def values_of(case: str, options: argparse.Namespace) -> Values:
    flags = [f"--flagfile={FLAGS / 'byol_benchmark.cfg'}"]
    values = command_line.parse(flags, configs.all_groups(), "") | CASES[case]
    values = configs.without_overridden(values, typed=CASES[case])
    data = large_photos(options.data, options.out / "photos") if case == PHOTOS else options.data
    batch_size = options.batch_size or values["batch_size"]
    return values | {"data": str(data), "precision": options.precision, "batch_size": batch_size}


def compare(case: str, options: argparse.Namespace) -> Values:
    values = values_of(case, options)
    best, trials = launch.best_peer_settings(options.out, options.peers, values)
    values["seconds"], runs = options.seconds, {"ours": list[Values](), "peer": list[Values]()}
    for repeat in range(options.repeats):
        for name, command in (
            ("ours", (sys.executable, options.ours, values)),
            ("peer", (options.peers, "peer", values | best)),
        ):
            kept = options.resume and launch.remembered(options.out, *command, repeat)
            runs[name].append(kept or launch.measure(*command))
            print(f"{case}, {name}: {runs[name][-1]}", file=sys.stderr)
    result: Values = {"peer_settings": best}
    for side, results in runs.items():
        speeds = [each["images_per_second"] for each in results]
        medians = {name: statistics.median(each[name] for each in results) for name in results[0]}
        result[side] = medians | {"slowest": min(speeds), "fastest": max(speeds)}
    result["peer"]["fewest_megabytes"] = min(each["megabytes"] for each in [*trials, *runs["peer"]])
    ratio = result["ours"]["images_per_second"] / result["peer"]["images_per_second"]
    return result | {"ratio": ratio}


def whole_fit(options: argparse.Namespace) -> Values:
    """Returns the speed of `fit` as a share of the bare step's, where steps are shortest."""
    recipes = {"byol_resnet8": values_of("byol_resnet8", options)}
    recipes["the defaults"] = {"data": str(options.data)}
    timing = {"seconds": 3 * options.seconds, "beside_bare_steps": True}
    return {
        name: launch.measure(sys.executable, "ours", values | timing)["share_of_bare_step"]
        for name, values in recipes.items()
    }


def print_tables(results: Values, shares: Values) -> None:
    speed = "{images_per_second:,.0f} ({slowest:,.0f}-{fastest:,.0f})"
    columns = ["Images a second", "Peer's", "Ratio", "Peak MB", "First step, s", "Of matmul peak"]
    print("| | " + " | ".join(columns) + " |\n|---|" + "---|" * len(columns))
    for case, result in results.items():
        ours, peer = result["ours"], result["peer"]
        cells = [speed.format(**ours), speed.format(**peer), f"{result['ratio']:.2f}"]
        cells.append(f"{ours['megabytes']:,.0f} / {peer['fewest_megabytes']:,.0f}")
        cells.append(f"{ours['first_step']:.0f} / {peer['first_step']:.0f}")
        cells.append(f"{ours['share_of_peak']:.0%}" if "share_of_peak" in ours else "")
        print(f"| {case} | " + " | ".join(cells) + " |")
    for case, result in results.items():
        print(f"The peer in {case}: {result['peer_settings']}")
    for name, share in shares.items():
        print(f"With {name}, fit runs at {share:.1%} of the bare step's speed.")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--data", type=Path, required=True, help="ten class folders, 32 pixels")
    parser.add_argument("--peers", required=True, help="a python with sides/requirements.txt")
    parser.add_argument("--cases", nargs="+", choices=[*CASES, "fit"], default=[*CASES, "fit"])
    parser.add_argument("--ours", choices=("ours", "ours_on_jax"), default="ours")
    parser.add_argument("--precision", choices=("float32", "mixed_bfloat16"), default="float32")
    parser.add_argument("--batch_size", type=int, help="in place of each case's own")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=6, help="timed in each repeat")
    parser.add_argument("--out", type=Path, default=Path("runs/benchmark"))
    parser.add_argument("--resume", action="store_true", help="keep and reuse the repeats too")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    results = {case: compare(case, options) for case in options.cases if case in CASES}
    shares = whole_fit(options) if "fit" in options.cases else {}
    if options.json:
        print(json.dumps({"cases": results, "share_of_bare_step": shares}))
    else:
        print_tables(results, shares)


if __name__ == "__main__":
    main()
