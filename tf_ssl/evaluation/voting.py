"""Ten-crop prediction. Shapes: B images, N classes."""

from collections.abc import Callable

from keras import KerasTensor as Tensor
from keras import ops


def ten_crop(logits: Callable[[Tensor], Tensor], images: Tensor, side: int) -> Tensor:
    """Returns the log of the mean softmax over four corners, the centre and their mirrors."""
    spare = images.shape[1] - side
    corners = [(0, 0), (0, spare), (spare, 0), (spare, spare), (spare // 2, spare // 2)]
    crops = [images[:, top : top + side, left : left + side] for top, left in corners]
    crops += [ops.flip(crop, axis=2) for crop in crops]
    log_probabilities = ops.log_softmax(logits(ops.concatenate(crops)))
    by_crop = ops.reshape(log_probabilities, (10, -1, log_probabilities.shape[-1]))
    return ops.logsumexp(by_crop, axis=0) - ops.log(10.0)
