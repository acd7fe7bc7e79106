"""Keras 3. ``recompute`` works on the TensorFlow, JAX and PyTorch backends, and loads only the one in use."""

from gradcheckpoint.hosts.keras.layers import recompute

__all__ = ["recompute"]
