"""The lines that made the ops of a saved graph, where TensorFlow recorded them."""

from __future__ import annotations

import traceback
from types import SimpleNamespace
from typing import Any

from google.protobuf import message, text_format

from gradcheckpoint.files import paths
from gradcheckpoint.files.parse import GraphFile
from gradcheckpoint.tf import marks


def source_line(file: GraphFile, name: str) -> str | None:
    """Return ``"file:line"`` for an op, from the graph or the file that ``save_debug_info=True`` puts beside it."""
    info = _debug_info(file)
    key = f"{name}@"
    if key in getattr(info, "name_to_trace_id", ()):
        frames = [info.frames_by_id[number] for number in info.traces_by_id[info.name_to_trace_id[key]].frame_id]
    else:  # the older layout, which has the innermost call first
        frames = list(info.traces[key].file_line_cols)[::-1] if key in info.traces else []
    calls = [
        traceback.FrameSummary(info.files[frame.file_index], frame.line, "", lookup_line=False)
        for frame in frames
        if 0 <= frame.file_index < len(info.files)
    ]
    return marks.source_line(SimpleNamespace(traceback=calls))


def _debug_info(file: GraphFile) -> Any:
    info, path = file.graph_def.debug_info, file.path.with_suffix(".debug")
    if info.files or not path.is_file():
        return info
    data = paths.read_bytes(path)
    try:
        return text_format.Parse(data, type(info)()) if file.is_text else type(info).FromString(data)
    except (message.DecodeError, text_format.ParseError, UnicodeDecodeError):
        return info  # another program's file of that name
