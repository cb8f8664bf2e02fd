"""The evaluate command on a run without labels, and the classifiers that it keeps."""

import csv
import json
import re
import shutil
from pathlib import Path

import keras
import numpy as np
import pytest
from helpers import CLASSES, assert_all_close, decoded, evaluated, write_colours
from hypothesis import given
from hypothesis import strategies as st
from sklearn.neighbors import KNeighborsClassifier

from tf_ssl import evaluate, predict
from tf_ssl.cli import command_line
from tf_ssl.core.errors import UsageError
from tf_ssl.evaluation import metrics
from tf_ssl.runs import finished
from tf_ssl.workflows import protocol_settings, selection

RECIPES = Path(__file__).parents[1] / "flags" / "evaluate"


def score(folder, data, *flags):
    arguments = [f"--run_dir={folder}", f"--data={data}", *flags]
    return evaluated(**command_line.parse(arguments, [protocol_settings.EvaluateConfig], ""))


def predictions(folder, data, *flags):
    predict.main([f"--run_dir={folder}", f"--data={data}", f"--output={folder}.csv", *flags])
    with Path(f"{folder}.csv").open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


def encoder_weights(path):
    model = keras.saving.load_model(path, compile=False)
    return getattr(model, "encoder", model).get_weights()


def test_knn_is_the_default_and_agrees_with_scikit_learn(byol_run, colours, tmp_path, capsys):
    data = shutil.copytree(colours, tmp_path / "data")
    write_colours(data / "val", 2, 20)
    evaluate.main([f"--run_dir={byol_run}", f"--data={data}", "--json"])
    result = json.loads(capsys.readouterr().out)
    encoder, splits = keras.saving.load_model(byol_run / "encoder.keras"), decoded(data, 8).splits
    train, test = ((encoder(splits[s].centres()), splits[s].labels) for s in ("train", "test"))
    reference = KNeighborsClassifier(40, metric="cosine", weights=lambda d: np.exp(-d / 0.1))
    assert result["score"] == pytest.approx(reference.fit(*train).score(*test))
    assert (result["protocol"], result["settings"]["k"]) == ("knn", 40)
    assert not (byol_run / "classifiers").exists()


@pytest.mark.parametrize(
    ("flags", "is_frozen"),
    [
        ("--protocol=logistic --refit", True),
        ("--protocol=linear --views=0 --epochs=300 --learning_rates=30,0", True),
        ("--protocol=finetune --sla --steps=5 --per_class=20 --learning_rates=0.001", False),
        ("--protocol=finetune --nogentle --refit --steps=150 --learning_rates=0,2", False),
    ],
)
def test_a_fitted_classifier_is_kept_and_predicts_as_it_scored(flags, is_frozen, byol_run, colours):
    result = score(byol_run, colours, *flags.split())
    assert result["interval"][0] < result["score"] > 0.7
    assert result["settings"].get("learning_rate") != 0
    rows = predictions(byol_run, colours / "test")
    hits = [Path(row["path"]).parent.name == row["label"].lstrip("'") for row in rows]
    assert np.mean(hits) == result["score"] == score(byol_run, colours)["score"]
    for row in rows:
        assert (row["unsure"] == "yes") == (float(row["probability"]) < result["unsure_below"])

    kept = encoder_weights(byol_run / "classifiers" / result["classifier"] / "model.keras")
    start = encoder_weights(byol_run / "encoder.keras")
    assert all(map(np.array_equal, kept, start)) == is_frozen


def test_test_images_choose_nothing(byol_run, colours, tmp_path):
    other = shutil.copytree(colours, tmp_path / "other")
    shutil.rmtree(other / "test")
    write_colours(other / "test", 3, 50)
    first, second = (score(byol_run, data, "--protocol=logistic") for data in (colours, other))
    for name in ("settings", "validation", "unsure_below"):
        assert first[name] == second[name]
    files = (
        byol_run / "classifiers" / r["classifier"] / "classifier.keras" for r in (first, second)
    )
    assert_all_close(*map(encoder_weights, files), atol=0)


def test_without_a_test_split_the_score_is_of_images_that_chose_nothing(byol_run, colours):
    result = score(byol_run, colours / "train", "--protocol=logistic", "--label_fraction=0.5")
    assert (result["images"], result["labels"], result["chose_the_winner"]) == (18, 39, False)


@pytest.mark.parametrize("flags", ["knn", "logistic", "linear", "finetune --steps=3"])
def test_several_labels_an_image_are_scored_by_map(flags, byol_run, colours, tmp_path):
    tags = dict(zip(CLASSES, ["warm", "warm|green", "blue"], strict=True))
    with (tmp_path / "tags.csv").open("w", encoding="utf-8", newline="") as file:
        rows = [(path, tags[path.parent.name]) for path in colours.glob("train/*/[0-9]*.png")]
        csv.writer(file).writerows([("path", "label"), *rows])
    result = score(byol_run, tmp_path / "tags.csv", *f"--protocol={flags}".split())
    assert result["score"] == result["map"] > 0.75
    if flags == "logistic":
        rows = predictions(byol_run, colours / "test" / CLASSES[1])
        assert {"warm", "green"} <= {row["label"] for row in rows}
        assert len(rows) > len({row["path"] for row in rows})


def test_compare_keeps_the_winner_of_validation(byol_run, colours, tiny):
    stock = tiny.replace("encoder", "stock", 1)
    result = score(
        byol_run, colours, "--protocol=compare", stock, "--per_class=1,20", "--minutes=0.01"
    )
    final = {entry["name"]: entry for entry in result["candidates"] if entry["labels"] == 60}
    assert len(final) == 6
    assert final[result["winner"]]["validation"] == max(e["validation"] for e in final.values())
    assert final[result["winner"]]["score"] == result["score"] == score(byol_run, colours)["score"]
    assert "There was no time to train anything on 3 labels." in result["notes"]
    assert not score(byol_run, colours, "--protocol=logistic", "--per_class=1")["is_default"]
    page = (byol_run / "report.html").read_text()
    assert page.index(result["verdict"][:30]) < page.index("<h2>")


@pytest.mark.parametrize(
    ("family", "shares", "outcome", "words"),
    [
        (selection.RUN, (0.9, 0.6), "clear", "The winner is this run"),
        (selection.STOCK, (0.9, 0.6), "clear", "The winner is the stock network.*did not pay off"),
        (selection.RUN, (0.8, 0.79), "within noise", "is within noise"),
        (selection.RUN, (0.6, 0.9), "upset", "tests better"),
    ],
)
def test_the_verdict_follows_the_paired_interval(family, shares, outcome, words):
    rng = np.random.default_rng(0)

    def entry(family, share):
        logits, labels = np.eye(2)[1 * (rng.permutation(200) < 200 * share)], np.ones(200, int)
        samples = metrics.resampled("top1", logits, labels)
        return selection.Score(family, "", 9, 0.0, share, [], samples, logits[:, 1], {})

    entries = [entry(family, shares[0]), entry(selection.SCRATCH, shares[1])]
    result = selection.verdict(entries[0], entries)
    assert result["outcome"] == outcome
    assert re.search(words, result["verdict"])


def test_four_of_thirty_images_make_no_clear_winner():
    def entry(family, right):
        hits, labels = np.arange(30) < right, np.ones(30, int)
        samples = metrics.resampled("top1", np.eye(2)[1 * hits], labels)
        return selection.Score(family, "", 9, 0.0, hits.mean(), [], samples, hits, {})

    entries = [entry(selection.RUN, 30), entry(selection.STOCK, 26)]
    assert selection.verdict(entries[0], entries)["outcome"] == "within noise"


@given(st.integers(10, 200), st.integers(0, 9), st.integers(0, 9))
def test_the_words_of_a_verdict_agree_with_its_interval(both, won, lost):
    def entry(family, hits):
        samples = metrics.resampled("top1", np.eye(2)[hits], np.ones(len(hits), int))
        return selection.Score(family, "", 9, 0.0, hits.mean(), [], samples, hits, {})

    entries = [
        entry(selection.RUN, np.repeat([1, 1, 0], [both, won, lost])),
        entry(selection.STOCK, np.repeat([1, 0, 1], [both, won, lost])),
    ]
    result = selection.verdict(entries[0], entries)
    low, high = map(float, re.search(r"interval (\S+) to (\S+?)\. ", result["verdict"]).groups())
    assert result["outcome"] == ("clear" if low > 0 else "upset" if high < 0 else "within noise")
    assert result["outcome"] == "within noise" or abs(won - lost) >= 5


def test_a_classifier_run_keeps_its_own_and_its_labels_stay_out_of_scores(run, tiny, colours):
    folder = run("--method=supervised", tiny, f"--data={colours / 'train'}", "--steps=2").folder
    result = score(folder, colours / "train", "--protocol=logistic", "--held_out=0.05")
    assert not result["is_default"]
    own, probe = (
        predictions(folder, colours / "test", *f) for f in ([], ["--classifier=logistic-1"])
    )
    assert own != probe
    assert own == predictions(folder, colours / "test", "--classifier=own")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--protocol=knn --sla", "knn` does not use `sla`"),
        ("--protocol=accuracy", "has no classifier"),
        ("--protocol=linear --per_class=1,2", "takes one `per_class`"),
        ("--protocol=linear --epochs=1 --steps=1", "Give only one"),
        ("--protocol=linear --learning_rates=a", "must be a number"),
        ("--metric=map", "can be top1"),
        ("--devices=tpu", "must be auto"),
    ],
)
def test_a_mistake_is_named_and_leaves_nothing(flags, message, byol_run, colours):
    with pytest.raises(UsageError, match=message):
        score(byol_run, colours, *flags.split())
    assert not (byol_run / "evaluations").exists()


def test_the_recipes_are_valid():
    import tensorflow_datasets as tfds

    sets = sorted(RECIPES.glob("sets/*.cfg"))
    assert len(sets) == 12
    for recipe in RECIPES.glob("*.cfg"):
        for data in sets:
            flags = [f"--flagfile={recipe}", f"--flagfile={data}"]
            values = command_line.parse(flags, [protocol_settings.EvaluateConfig], "")
            protocol_settings.EvaluateConfig.of(
                {"run_dir": ["run"], "data": "own"} | values
            ).check_for(values["protocol"])
    for name, config in re.findall(r"tfds:(\w+)/?(.*)", "".join(path.read_text() for path in sets)):
        assert not config or config in tfds.builder_cls(name).builder_configs
        assert tfds.builder_cls(name).name == name


def test_deleting_classifiers_keeps_the_order_and_leaves_a_default(byol_run, colours):
    def kept():
        return finished.Run.open(byol_run).classifier()

    score(byol_run, colours, "--protocol=logistic")
    first = kept().folder
    card = json.loads((first / finished.METADATA).read_text()) | {"is_default": False}
    (first.rename(first.with_name("logistic-7")) / finished.METADATA).write_text(json.dumps(card))
    assert (kept().folder.name, kept().metadata.padding) == ("logistic-7", 1)
    score(byol_run, colours, "--protocol=logistic")
    assert kept().folder.name == "logistic-8"
