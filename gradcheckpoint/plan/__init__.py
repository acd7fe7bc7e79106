"""The simulator, the search over the moves, and the gates that make TensorFlow follow a plan."""
