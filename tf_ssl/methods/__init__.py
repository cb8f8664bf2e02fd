"""The learning methods, and what their `fit` needs."""
