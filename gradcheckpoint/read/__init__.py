"""Read a ``tf.Graph``, with its functions and loops, into the graph of ``ir``."""
