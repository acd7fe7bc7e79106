"""A TensorFlow graph read as a plain view."""
