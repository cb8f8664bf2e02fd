"""From a folder of images to a fitted model, and back from a run."""

import contextlib
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tf_ssl.core import messages
from tf_ssl.core.budget import Budget

if TYPE_CHECKING:
    from tf_ssl.serving.predictor import Predictor


def fit(
    data: str | Path,
    labeled: str | Path | None = None,
    minutes: float | None = None,
    run_dir: str | Path | None = None,
    *,
    method: str | None = None,
    verbose: bool = True,
    **settings: Any,
) -> "Predictor":
    """Fits a model to your images, as `tf_ssl.auto` does. The same call resumes a stopped one.

    Args:
        data: A folder or zip archive of images, a table of paths and labels, or "tfds:NAME".
        labeled: The labelled images, in any of those forms, if `data` has no labels.
        minutes: The time for all of it. The default is 15, or with `method`, that of `train`.
        run_dir: Where the run, its report and its export go. By default, under runs/.
        method: Train with this one method, such as "byol" or "sla", as `tf_ssl.train` does.
        verbose: Show progress, unless you have set the level of the logger "tf_ssl".
        **settings: Any other flag of that command, such as `encoder="resnet8"`.

    Returns:
        The classifier that `auto` kept; or with `method`, what it trained.

    Raises:
        UsageError: A `ValueError` that names a mistake in the data or the settings.

    >>> model = fit(photos, method="supervised", encoder=encoder_file, steps=2, verbose=False)
    >>> model.class_names
    ['dark', 'light']
    """
    from tf_ssl.workflows import train
    from tf_ssl.workflows.auto.settings import AutoConfig
    from tf_ssl.workflows.auto.stages import auto

    settings |= {"data": data, "labeled": labeled, "minutes": minutes, "run_dir": run_dir}
    with messages.showing() if verbose else contextlib.nullcontext():
        if method:
            return load(train.train(settings | {"method": method}, Budget())[0])
        done = auto(AutoConfig.of(settings), Budget())
        messages.log.info(done.written)
        return load(done.run_dir, classifier=done.classifier)


def load(run_dir: str | Path, **settings: Any) -> "Predictor":
    """Opens a finished run.

    Args:
        run_dir: The folder that `fit` or a command wrote.
        **settings: `classifier`, the name of one that an evaluation kept; `head`, for SLA;
            `support`, a few examples of each of some new classes; or the cache and the ranges, as
            for `tf_ssl.predict`.

    Returns:
        The run's classifier; or if it has none, its encoder, which can embed and be exported. A
        transfer gives a model whose `predict` returns masks, boxes or depth maps.

    >>> load(run_dir).predict("new").labels
    ['dark', 'light']
    """
    from tf_ssl.runs.finished import Run
    from tf_ssl.workflows import use

    return use.load(Run.open(run_dir, or_transfer=True), use.LoadConfig.of(settings))
