"""Networks that others have trained, rebuilt from stock Keras layers."""
