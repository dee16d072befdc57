"""A small typed IR for compute kernels, with its builder, verifier and renderers."""
