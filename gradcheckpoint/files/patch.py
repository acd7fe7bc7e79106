"""Carry an edit of a loaded graph back into its file.

The file is patched, not exported anew. All that the edit left alone stays as its writer made it, so the TensorFlow
that wrote the file can still read it, though this one has added attributes to many types of op since.
"""

from __future__ import annotations

import dataclasses
from typing import Any

from gradcheckpoint.files.parse import GraphFile
from gradcheckpoint.tf import private_files
from gradcheckpoint.tf.defs import all_nodes, copy_of

_SHAPES = "_output_shapes"


def patched(file: GraphFile, before: Any, after: Any) -> GraphFile:
    """Return ``file`` with the difference between two ``GraphDef``s of its loaded graph."""
    proto = type(file.proto)()
    proto.CopyFrom(file.proto)
    result = dataclasses.replace(file, proto=proto)
    graph_def = result.graph_def
    known = {(node.op, key) for node in all_nodes(graph_def) for key in node.attr}
    stored = {node.name: node for node in graph_def.node}
    unedited = {node.name: node for node in before.node}
    for node in after.node:
        if node.name not in stored:
            added = graph_def.node.add()
            added.CopyFrom(node)
            _strip_new_defaults(added, known)
            original = stored.get(copy_of(node) or "")
            if (
                original is not None
                and _SHAPES in original.attr
                and _settings(node) == _settings(unedited[original.name])
            ):
                added.attr[_SHAPES].CopyFrom(original.attr[_SHAPES])
        elif node != unedited[node.name]:
            _update(stored[node.name], unedited[node.name], node)
    functions = {function.signature.name for function in before.library.function}
    for function in after.library.function:
        if function.signature.name not in functions:
            graph_def.library.function.append(function)
            for node in graph_def.library.function[-1].node_def:
                _strip_new_defaults(node, known)
    if result.is_meta and proto.meta_info_def.stripped_op_list.op:
        _list_new_types(proto.meta_info_def.stripped_op_list, graph_def)
    return result


def _settings(node: Any) -> dict[str, Any]:
    return {key: value for key, value in node.attr.items() if not key.startswith("_")}


def _update(stored: Any, before: Any, after: Any) -> None:
    stored.input[:] = after.input
    if _settings(before) != _settings(after):  # a loop may have gained outputs
        stored.attr.pop(_SHAPES, None)
    for key in {*before.attr, *after.attr}:
        if key not in after.attr:
            stored.attr.pop(key, None)
        elif key not in before.attr or before.attr[key] != after.attr[key]:
            stored.attr[key].CopyFrom(after.attr[key])


def _strip_new_defaults(node: Any, known: set[tuple[str, str]]) -> None:
    """A reader fills in the defaults that it knows, and rejects an attribute that it does not know."""
    op_def = private_files.op_def(node.op)
    for attribute in op_def.attr if op_def else ():
        name = attribute.name
        is_new = name in node.attr and (node.op, name) not in known
        if is_new and attribute.HasField("default_value") and node.attr[name] == attribute.default_value:
            del node.attr[name]


def _list_new_types(op_list: Any, graph_def: Any) -> None:
    types = {node.op for node in all_nodes(graph_def)} - {op_def.name for op_def in op_list.op}
    op_list.op.extend(filter(None, map(private_files.op_def, types)))
    op_list.op.sort(key=lambda op_def: op_def.name)
