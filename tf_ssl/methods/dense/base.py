"""What the dense tasks share: a backbone, windows to train on, and one step."""

from collections.abc import Sequence
from typing import Any

import keras
from keras import KerasTensor as Tensor
from keras import ops

from tf_ssl.augment.windows import Window, Windows
from tf_ssl.methods.method import Method
from tf_ssl.networks.feature_maps import maps_by_stride


class DenseMethod(Method):
    """Trains a head and a `backbone`, which is its `encoder`, on batches of (images, targets).

    Args:
        encoder: What `tf_ssl.backbone` returns.
        image_size: The longer side that images are brought to.
        windows: The augmentation.
        seed: Fixes the order of the images, and their windows.
    """

    image_shape = (None, None, 3)
    label_count = 0  # its targets are no class indices

    def __init__(
        self,
        encoder: keras.Model,
        *,
        image_size: int,
        windows: Windows,
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(encoder, None, seed, **kwargs)
        self.encoder, self.image_size, self.windows = encoder, image_size, windows
        self.stride, deepest = max(maps_by_stride(encoder).items())
        self.channels = deepest.shape[-1]

    def build(self, input_shape: Sequence[Any]) -> None:
        """There is nothing left to build, as no weight depends on the size."""

    def call(self, images: Tensor, training: bool = False) -> Tensor:
        """Returns the deepest feature map."""
        return self.encoder(self.pixels(images), training=training)[f"stride_{self.stride}"]

    def annotated(self, images: Tensor, targets: Tensor) -> Tensor:
        """Says which pixels are worth a window: bool [B, H, W]."""
        raise NotImplementedError

    def moved(self, targets: Tensor, window: Window) -> Tensor:
        raise NotImplementedError

    def objective(self, images: Tensor, targets: Tensor) -> Tensor:
        """Returns the training loss of each image."""
        raise NotImplementedError

    def answer(self, images: Tensor, size: tuple[Any, Any]) -> dict[str, Tensor]:
        """Predicts for images that have been brought to `image_size` from `size`, at `size`."""
        raise NotImplementedError

    def train_step(self, data: Any) -> dict[str, Tensor]:
        images, targets = self.pixels(data[0]), data[1]
        draws = self.draws(images, self.windows.draws_per_image, stream=0)
        window = self.windows.draw(draws, self.annotated(images, targets))
        images, targets = self.windows.show(images, window, draws), self.moved(targets, window)
        self.loss_tracker.update_state(self.minimize(lambda: self.objective(images, targets)))
        return self.get_metrics_result()

    def mean_over(self, losses_bhw: Tensor, weights_bhw: Tensor) -> Tensor:
        """Returns a loss per image whose mean is the weighted one over all replicas' pixels."""
        weights_bhw = ops.cast(weights_bhw, "float32")
        totals, _ = self.across_replicas(ops.sum(weights_bhw, axis=(1, 2)))
        return ops.sum(losses_bhw * weights_bhw, axis=(1, 2)) / ops.maximum(ops.mean(totals), 1e-6)

    def get_config(self) -> dict[str, Any]:
        config = {name: each for name, each in super().get_config().items() if name != "preprocess"}
        return {**config, "image_size": self.image_size, "windows": self.windows}
