"""Helpers that work on TensorFlow's own graphs and ops. Only the ``private*`` files use its private API."""
