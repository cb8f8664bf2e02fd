"""Batched augmentation in `keras.ops`, with one draw per image."""
