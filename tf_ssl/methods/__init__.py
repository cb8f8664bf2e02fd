"""The learning methods: one `keras.Model` per file."""
