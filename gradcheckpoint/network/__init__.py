"""Networks from config dicts, in RETURNN's spelling.

network = build("conformer.json")
train_op = network.minimize(tf.compat.v1.train.AdamOptimizer())
gradcheckpoint.rewrite(network.loss, train_op, shapes=network.shapes(batch=8, time=200), **network.options)
"""

from gradcheckpoint.network import layers  # noqa: F401  Importing it registers the built-in classes.
from gradcheckpoint.network.builder import Network, build
from gradcheckpoint.network.config import Config, load
from gradcheckpoint.network.frames import Frames
from gradcheckpoint.network.layer import Layer
from gradcheckpoint.network.registry import register_layer

__all__ = ["Config", "Frames", "Layer", "Network", "build", "load", "register_layer"]
