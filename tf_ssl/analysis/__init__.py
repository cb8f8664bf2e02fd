"""Questions about a collection of images that its embeddings answer."""
