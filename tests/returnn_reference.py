"""Runs a network in RETURNN. Importing RETURNN changes TensorFlow's global modes, so this is a process of its own.

Usage: returnn_reference.py REQUEST.pickle ANSWER.pickle
"""

import pickle
import sys
from pathlib import Path

import numpy as np
import tensorflow as tf
from returnn.config import Config
from returnn.tf.network import TFNetwork
from returnn.util import BehaviorVersion


def with_standard_lstms(network, weights):
    """RETURNN needs minutes to compile its default LSTM. Its standard one is the same but for the weights' layout."""
    for name, layer in network.items():
        if layer["class"] == "rec":
            layer.update(unit="standardlstm", unit_opts={"forget_bias": 0.0})
            kernel = np.concatenate([weights[f"{name}/rec/W"], weights[f"{name}/rec/W_re"]])
            for key, value in {"kernel": kernel, "bias": weights[f"{name}/rec/b"]}.items():
                candidate, input_gate, *others = np.split(value, 4, axis=-1)
                weights[f"{name}/rec/lstm_cell/{key}"] = np.concatenate([input_gate, candidate, *others], axis=-1)


def run(config, weights, data, lengths):
    with_standard_lstms(config["network"], weights)
    BehaviorVersion.set(24)
    training = tf.compat.v1.placeholder(tf.bool, [])
    network = TFNetwork(config=Config({"extern_data": config["extern_data"]}), train_flag=training)
    network.construct_from_dict(config["network"])
    outputs = {
        name: network.get_layer(name).output.copy_as_batch_major().copy_with_feature_last()
        for name in config["network"]
    }
    fetches = {
        "values": {name: output.placeholder for name, output in outputs.items()},
        "lengths": {name: output.get_sequence_lengths() for name, output in outputs.items()},
        "loss": network.get_objective(),
    }
    variables = {variable.op.name: variable for variable in network.get_params_list()}
    answer = {"shapes": {name: tuple(variable.shape) for name, variable in variables.items()}}

    feed = {network.extern_data.get_batch_info().dim: len(lengths)}
    for key, array in data.items():
        feed[network.extern_data.data[key].placeholder] = array
        feed[network.extern_data.data[key].get_sequence_lengths()] = lengths
    with tf.compat.v1.Session() as session:
        for name, variable in variables.items():
            variable.load(weights[name], session)
        answer[False] = session.run(fetches, {**feed, training: False})
        answer[True], _ = session.run([fetches, network.get_post_control_dependencies()], {**feed, training: True})
        answer["variables"] = session.run(variables)
    return answer


if __name__ == "__main__":
    Path(sys.argv[2]).write_bytes(pickle.dumps(run(**pickle.loads(Path(sys.argv[1]).read_bytes()))))
