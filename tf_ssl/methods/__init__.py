"""One `keras.Model` for each way of learning."""
