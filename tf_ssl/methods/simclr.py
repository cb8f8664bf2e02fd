"""SimCLR (Chen et al. 2020), the contrastive method that BYOL is compared with.

Shapes: B images on this replica, G on all replicas, P projection dimensions.
"""

from typing import Any

import keras
from keras import KerasTensor as Tensor
from keras import layers, ops

from tf_ssl.losses import unit
from tf_ssl.methods.table import SimCLRSettings
from tf_ssl.methods.two_views import TwoViews, Views
from tf_ssl.networks.blocks import batch_norm
from tf_ssl.networks.heads import mlp


@keras.saving.register_keras_serializable("tf_ssl")
class SimCLR(TwoViews):
    """Learns `encoder` without labels: pick out each view's partner among all views in the batch.

    Args:
        encoder: Any Keras image model.
        views: As for `TwoViews`. The default has SimCLR's colour changes.
        projection_size: Width of the projector's output.
        temperature: Divides the cosines.
        **kwargs: `preprocess` and `seed`, as for `Method`.

    >>> model = SimCLR(encoder, temperature=0.5)
    >>> model.compile("adamw")
    >>> history = model.fit(images, verbose=0)
    """

    def __init__(
        self,
        encoder: keras.Model,
        views: Views = None,
        *,
        projection_size: int = SimCLRSettings.projection_size,
        temperature: float = SimCLRSettings.temperature,
        **kwargs: Any,
    ) -> None:
        super().__init__(encoder, views, **kwargs)
        self.settings = SimCLRSettings(projection_size=projection_size, temperature=temperature)

    def build_heads(self, size: tuple[int, int], features: int) -> None:
        head = mlp(features, features, self.settings.projection_size, name="mlp")
        stack = [layers.Input((features,)), head, batch_norm("norm")]
        self.projector = keras.Sequential(stack, name="projector")

    def objective(self, view1: Tensor, view2: Tensor, training: bool = True) -> Tensor:
        features = self.encoder(ops.concatenate([view1, view2]), training=training)  # one pass
        first_bp, second_bp = ops.split(self.projector(features, training=training), 2)
        projections_b2p = unit(ops.stack([first_bp, second_bp], axis=1))
        everyone_g2p, places_b = self.across_replicas(projections_b2p)
        return nt_xent(projections_b2p, everyone_g2p, places_b, self.settings.temperature)


def nt_xent(own_b2p: Tensor, everyone_g2p: Tensor, places_b: Tensor, temperature: float) -> Tensor:
    """Returns eq. 1, averaged over each image's two views: [B]. The official code sums them.

    The vectors have unit length, and `own_b2p` is the rows `places_b` of `everyone_g2p`.
    """
    logits_b2g2 = ops.einsum("bvp,gwp->bvgw", own_b2p, everyone_g2p) / temperature
    same_image_bg = ops.one_hot(places_b, ops.shape(everyone_g2p)[0], dtype="float32")
    itself_b2g2 = same_image_bg[:, None, :, None] * ops.eye(2, dtype="float32")[None, :, None, :]
    all_others_b2 = ops.logsumexp(logits_b2g2 - 1e9 * itself_b2g2, axis=(2, 3))
    partner_b = ops.sum(own_b2p[:, 0] * own_b2p[:, 1], axis=-1) / temperature
    return ops.mean(all_others_b2, axis=1) - partner_b
