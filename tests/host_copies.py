"""Which tensors a GPU would have to copy to its host, going by the kernels that TensorFlow registers."""

import functools

import tensorflow as tf
from tensorflow.python.framework import kernels


@functools.cache
def gpu_kernels(type_):
    registered = kernels.get_registered_kernels_for_op(type_).kernel
    return [kernel for device in ("GPU", "DEFAULT") for kernel in registered if kernel.device_type == device]


def _gpu_kernel(op):
    def takes(constraint):
        value = op.node_def.attr[constraint.name]
        return {*(value.list.type or [value.type])} <= {*constraint.allowed_values.list.type}

    fitting = (kernel for kernel in gpu_kernels(op.type) if all(map(takes, kernel.constraint)))
    return None if "CPU" in op.device else next(fitting, None)


def _is_on_host(op, arguments, position):
    kernel = _gpu_kernel(op)
    names = [each.name for each in arguments for _ in range(op.get_attr(each.number_attr) if each.number_attr else 1)]
    return kernel is None or names[min(position, len(names) - 1)] in kernel.host_memory_arg


def copies_to_host(graph):
    """Return the names of the tensors that are made on the GPU and read on the host. Constants are left out."""
    return {
        tensor.name
        for op in graph.get_operations()
        for slot, tensor in enumerate(op.inputs)
        if tensor.op.type not in ("Const", "Placeholder")
        and tensor.dtype != tf.resource
        and _is_on_host(op, op.op_def.input_arg, slot)
        and not _is_on_host(tensor.op, tensor.op.op_def.output_arg, tensor.value_index)
    }
