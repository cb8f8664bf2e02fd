"""What the methods without labels share: two random views of each image."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import keras
from keras import KerasTensor as Tensor

from tf_ssl.methods.method import Method
from tf_ssl.networks.encoders import Preprocess

Views: TypeAlias = keras.Layer | Sequence[keras.Layer] | None


class TwoViews(Method):
    """A method that compares two views. A subclass writes `objective`, and sets default views."""

    def __init__(
        self,
        encoder: keras.Model,
        views: Views,
        preprocess: Preprocess | None,
        seed: int | None,
        **kwargs: Any,
    ) -> None:
        super().__init__(encoder, preprocess, seed, **kwargs)
        self.views = [views, views] if isinstance(views, keras.Layer) else list(views or [])
        if views is not None and [isinstance(v, keras.Layer) for v in self.views] != [True, True]:
            raise ValueError(f"`views` must be one Keras layer or two. Received: {views}.")

    def objective(self, view1: Tensor, view2: Tensor, training: bool = True) -> Tensor:
        """Returns the loss per image, [B]."""
        raise NotImplementedError

    def two_views(self, data: Any, training: bool) -> list[Tensor]:
        images, _, _ = keras.utils.unpack_x_y_sample_weight(data)
        return [self.augmented(view, images, i, training) for i, view in enumerate(self.views)]

    def test_step(self, data: Any) -> dict[str, Tensor]:
        view1, view2 = self.two_views(data, training=False)
        self.loss_tracker.update_state(self.objective(view1, view2, training=False))
        return self.get_metrics_result()

    def encoder_input_size(self, height: int, width: int) -> tuple[int, int]:
        return self.size_after(self.views[0], height, width) if self.views else (height, width)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), **vars(self.settings), "views": list(self.views) or None}
