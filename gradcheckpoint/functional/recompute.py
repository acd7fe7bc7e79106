"""A call in a graph whose gradient recomputes its tensors. ``recompute_grad`` and ``scan`` both come here."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from gradcheckpoint.functional import backward, first_call, region, second_call
from gradcheckpoint.functional.call import Call, substitute
from gradcheckpoint.tf import hooks
from gradcheckpoint.tf.link import link


def run(call: Call, seed: tf.Tensor) -> Any:
    """Trace ``call``, and have its gradient copy its ops or, if it asks which call this is, trace it again."""
    backward.install()
    hooks.check_scopes()
    hooks.check_edits()
    scopes = first_call.open_scopes()
    result, traced = region.trace_call(call, seed)
    results = traced.results
    if not results:
        return result
    if traced.was_asked or call.needs_second_call:
        ends = second_call.link_results(first_call.note(traced, scopes))
    else:
        ends = link(results, results, lambda upstream, watched: backward.open_region(traced, upstream))
    traced.trace.ends = ends
    traced.trace.collect()
    return substitute(result, results, ends)
