"""What the methods without labels share: two random views of each image."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import keras
from keras import KerasTensor as Tensor

from tf_ssl.augment.views import view_pair
from tf_ssl.methods.method import Method
from tf_ssl.methods.table import MethodSettings

Views: TypeAlias = keras.Layer | Sequence[keras.Layer] | None


class TwoViews(Method):
    """A method that learns by comparing two views. A subclass writes its heads and `objective`.

    Args:
        encoder: Any Keras image model.
        views: Two layers, or one for both, that map pixels 0-255 to a random view. The default is
            `view_pair` at the encoder's input size, or else at the size of the images.
        **kwargs: `preprocess` and `seed`, as for `Method`.

    >>> class Invariance(TwoViews):
    ...     def build_heads(self, size, features):
    ...         pass
    ...
    ...     def objective(self, view1, view2, training=True):
    ...         first, second = (self.encoder(each, training=training) for each in (view1, view2))
    ...         return keras.losses.cosine_similarity(first, second)
    >>> model = Invariance(encoder)
    >>> model.compile("sgd")
    >>> history = model.fit(images, verbose=0)
    """

    settings: Any = MethodSettings()  # the subclass's own arguments, which a saved model holds

    def __init__(self, encoder: keras.Model, views: Views = None, **kwargs: Any) -> None:
        super().__init__(encoder, **kwargs)
        self.views = [views, views] if isinstance(views, keras.Layer) else list(views or [])
        if views is not None and [isinstance(v, keras.Layer) for v in self.views] != [True, True]:
            raise ValueError(f"`views` must be one Keras layer or two. Received: {views}.")

    def objective(self, view1: Tensor, view2: Tensor, training: bool = True) -> Tensor:
        """Returns the loss per image, [B]."""
        raise NotImplementedError

    def add_parts(self, size: tuple[int, int], features: int) -> None:
        self.views = self.views or list(view_pair(size, **self.settings.views(min(size))))
        self.build_heads(size, features)

    def train_step(self, data: Any) -> dict[str, Tensor]:
        (view1, view2), more = self.two_views(data, training=True), self._further_inputs(data)
        self.loss_tracker.update_state(self.minimize(lambda: self.objective(view1, view2, **more)))
        return self.get_metrics_result()

    def test_step(self, data: Any) -> dict[str, Tensor]:
        view1, view2 = self.two_views(data, training=False)
        self.loss_tracker.update_state(self.objective(view1, view2, training=False))
        return self.get_metrics_result()

    def two_views(self, data: Any, training: bool) -> list[Tensor]:
        images, _, _ = keras.utils.unpack_x_y_sample_weight(data)
        return [self.augmented(view, images, i, training) for i, view in enumerate(self.views)]

    def _further_inputs(self, data: Any) -> dict[str, Any]:
        """Returns the keyword arguments that `objective` gets in training, beside the two views."""
        return {}

    def get_config(self) -> dict[str, Any]:
        views = list(self.views) or None
        return {**super().get_config(), **self.settings.as_dict(), "views": views}
