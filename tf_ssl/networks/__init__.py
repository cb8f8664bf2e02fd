"""Encoders and heads, built from stock Keras layers."""
