"""The one training loop, and what each family of methods brings to it."""
