"""Edits to a TensorFlow graph."""
