"""From a view to a plan. Nothing here imports TensorFlow."""
