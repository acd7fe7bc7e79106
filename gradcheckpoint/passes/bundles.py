"""Let each weight be updated as soon as its own gradient is ready. ``analysis/bundles.py`` says what hinders that."""

from __future__ import annotations

from gradcheckpoint.analysis.bundles import unbundled_inputs
from gradcheckpoint.analysis.view import View
from gradcheckpoint.passes.draft import Draft, without_unread


def unbundle_gradients(view: View) -> View:
    """Drop each ``IdentityN`` between the gradients and the updates."""
    draft = Draft(view)
    for node, inputs in unbundled_inputs(view).items():
        draft.set_inputs(node, inputs)
    return without_unread(draft.finish())
