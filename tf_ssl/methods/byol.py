"""Bootstrap Your Own Latent (Grill et al. 2020, algorithm 1).

Shapes: B images on this replica, G on all replicas, D encoder features, P projection dimensions.
"""

import math
from collections.abc import Sequence
from typing import Any

import keras
from keras import KerasTensor as Tensor
from keras import ops

from tf_ssl.augment.views import View
from tf_ssl.core.errors import UsageError
from tf_ssl.losses import byol_loss
from tf_ssl.methods.method import ON_TENSORFLOW
from tf_ssl.methods.table import BYOLSettings
from tf_ssl.methods.two_views import TwoViews, Views
from tf_ssl.networks.ema import Shadow
from tf_ssl.networks.heads import mlp
from tf_ssl.optimizers import orthogonalized

if ON_TENSORFLOW:
    from tf_ssl.training import fitting, replicas

_BATCHES_BETWEEN_CHECKS = 32


@keras.saving.register_keras_serializable("tf_ssl")
class BYOL(TwoViews):
    """Learns `encoder` without labels: from one view, predict the target's view of another.

    Args:
        encoder: Any Keras image model. Feature maps are averaged to one vector per image.
        views: Two layers, or one for both, that map pixels 0-255 to a random view. The default is
            `view_pair` at the encoder's input size, or else at the size of the images.
        hidden_size: Width of the hidden layer of the projector and the predictor.
        projection_size: Width of their output.
        target_decay: Where the decay of the `TargetEMA` that `fit` adds starts.
        whiten_targets: Decorrelate the target's projections over each batch. The paper does not,
            but a short run learns much sooner with it.
        small_views: Further views, at 0.6 of the side, from which the online network predicts both
            targets (multi-crop, Caron et al. 2020). They need `View`s, and an encoder of any size.
        **kwargs: `preprocess` and `seed`, as for `Method`.

    >>> model = BYOL(encoder, hidden_size=32)
    >>> model.compile(tf_ssl.LARS(0.3))
    >>> history = model.fit(images, epochs=2, verbose=0)
    >>> model.encoder.output_shape
    (None, 8)
    """

    def __init__(
        self,
        encoder: keras.Model,
        views: Views = None,
        *,
        hidden_size: int = BYOLSettings.hidden_size,
        projection_size: int = BYOLSettings.projection_size,
        target_decay: float = BYOLSettings.target_decay,
        whiten_targets: bool = BYOLSettings.whiten_targets,
        small_views: int = BYOLSettings.small_views,
        **kwargs: Any,
    ) -> None:
        super().__init__(encoder, views, **kwargs)
        self.settings = BYOLSettings(
            hidden_size=hidden_size,
            projection_size=projection_size,
            target_decay=target_decay,
            whiten_targets=whiten_targets,
            small_views=small_views,
        )

    def build_heads(self, size: tuple[int, int], features: int) -> None:
        hidden, projection = self.settings.hidden_size, self.settings.projection_size
        self.projector = mlp(features, hidden, projection, name="projector")
        self.predictor = mlp(projection, hidden, projection, name="predictor")
        # The paper's target starts from random weights of its own; ours starts as a copy.
        self.target = Shadow(self.encoder, self.projector, name="target")
        self.smaller = self._smaller_views() if self.settings.small_views else []

    def objective(
        self, view1: Tensor, view2: Tensor, training: bool = True, small: Sequence[Tensor] = ()
    ) -> Tensor:
        """Returns the symmetric loss per image, [B], in [0, 8]. No gradient reaches the target."""

        def predict(view: Tensor) -> Tensor:
            features_bd = self.encoder(view, training=training)
            return self.predictor(self.projector(features_bd, training=training), training=training)

        # One pass per view, so that each view has batch statistics of its own.
        target1, target2 = (self.target(view, training=training) for view in (view1, view2))
        if self.settings.whiten_targets:
            target1, target2 = self._whitened(target1), self._whitened(target2)
        # The small views share a pass. It comes first, to count least in the moving statistics.
        further = ops.split(predict(ops.concatenate(small)), len(small)) if small else []
        loss_b = byol_loss(predict(view1), target2) + byol_loss(predict(view2), target1)
        for prediction in further:
            loss_b += (byol_loss(prediction, target1) + byol_loss(prediction, target2)) / 2
        return loss_b * 2 / (2 + len(small))

    def _further_inputs(self, data: Any) -> dict[str, Any]:
        images, _, _ = keras.utils.unpack_x_y_sample_weight(data)
        small = [self.augmented(view, images, 2 + i) for i, view in enumerate(self.smaller)]
        return {"small": small} if small else {}  # a subclass's `objective` need not take them

    def _smaller_views(self) -> list[View]:
        if not all(isinstance(view, View) for view in self.views):
            raise UsageError(f"`small_views` needs views that are `View`s. Received: {self.views}.")
        views = [self.views[i % 2].smaller() for i in range(self.settings.small_views)]
        height, width = views[0].height, views[0].width
        try:
            self.encoder(keras.Input((height, width, self.image_shape[2])))
        except ValueError as error:
            raise UsageError(
                f"The encoder cannot take small views of {width} x {height} pixels. Give "
                "`small_views=0`."
            ) from error
        return views

    def _whitened(self, targets_bp: Tensor) -> Tensor:
        """A young target varies along a few directions, and the loss would teach only those."""
        everyone_gp, places_b = self.across_replicas(ops.stop_gradient(targets_bp))
        standard_gp = ops.cast(everyone_gp, "float32")
        standard_gp -= ops.mean(standard_gp, axis=0)
        standard_gp *= ops.rsqrt(ops.mean(ops.square(standard_gp), axis=0) + 1e-5)
        return ops.take(orthogonalized(standard_gp), places_b, axis=0)

    def required_callbacks(self, given: Sequence[Any]) -> list[keras.callbacks.Callback]:
        if self.steps_per_execution > 1:
            raise ValueError(
                "BYOL moves its target after every step, so it needs `steps_per_execution=1`. "
                f"Received: steps_per_execution={self.steps_per_execution}."
            )
        # The target moves first, so that a checkpoint made by another callback holds it.
        own = [callback for callback in given if isinstance(callback, TargetEMA)]
        others = [callback for callback in given if not isinstance(callback, TargetEMA)]
        return (own or [TargetEMA(self.settings.target_decay)]) + others


class TargetEMA(keras.callbacks.Callback):
    """Moves BYOL's target after each optimizer update: `target = tau target + (1 - tau) online`.

    Tau rises from `decay` to 1 along a cosine. Batch-norm statistics are not averaged.

    Args:
        decay: Tau at the first update.
        total_steps: Updates after which tau is 1; `math.inf` keeps it constant. The default is the
            end of the current `fit`. With data of unknown length, tau is constant for one epoch.

    >>> TargetEMA(0.996, total_steps=1000).tau(500)
    0.998
    """

    checkpoint_key, remembered = "TargetEMA", ("_last_update",)

    def __init__(
        self, decay: float = BYOLSettings.target_decay, total_steps: float | None = None
    ) -> None:
        super().__init__()
        if not 0 <= decay <= 1:
            raise ValueError(f"`decay` must be between 0 and 1. Received: decay={decay}.")
        self.decay, self.total_steps = decay, total_steps
        self._last_update = math.inf

    def tau(self, update: int) -> float:
        progress = min(update / (self.total_steps or self._last_update), 1)
        return 1 - (1 - self.decay) * (1 + math.cos(math.pi * progress)) / 2

    def on_train_begin(self, logs: Any = None) -> None:
        if self.model.step.numpy() == 0:
            self.model.target.reset()  # the encoder may have been given weights since it was built
        self._move = replicas.on_every_replica(self.model, self.model.target.update)
        self._updates = self._updates_so_far()
        self._batches_per_epoch = self.params["steps"]
        # A batch that is accumulated, or skipped after an overflow, is no update.
        is_wrapped = hasattr(self.model.optimizer, "inner_optimizer")
        self._is_counting = False  # a resumed epoch first repeats batches without training on them
        self._updates_every_batch = not is_wrapped and fitting.batches_per_update(self.model) == 1

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._batches, self._last_update = 0, math.inf
        if self._batches_per_epoch:
            batches_left = (self.params["epochs"] - epoch) * self._batches_per_epoch
            self._last_update = self._updates + batches_left / fitting.batches_per_update(
                self.model
            )

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self._batches += 1
        # Asking the optimizer waits for the device. A run that is short of time moves its count on.
        is_counted = self._is_counting and self._batches % _BATCHES_BETWEEN_CHECKS
        updates = self._updates + 1 if is_counted else self._updates_so_far()
        if updates > self._updates:
            self._move(ops.convert_to_tensor(1 - self.tau(self._updates), "float32"))
            self._updates, self._is_counting = updates, self._updates_every_batch

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._batches_per_epoch = self._batches_per_epoch or self._batches

    def _updates_so_far(self) -> int:
        return int(ops.convert_to_numpy(self.model.optimizer.iterations))
