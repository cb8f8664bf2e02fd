"""What `fit` needs: the step, replicas, data feeding, checkpoints and fast kernels."""
