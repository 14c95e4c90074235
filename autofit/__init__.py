"""Make a JAX training step fit in accelerator memory."""
