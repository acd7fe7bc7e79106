"""The reasons for keeping a tensor, in words."""

from __future__ import annotations

from gradcheckpoint.ops.reasons import Reason, Why

_WORDS = {
    Reason.ASKED: "listed in keep=",
    Reason.EXCLUDED: "made under exclude_scope()",
    Reason.FED: "may be fed",
    Reason.FETCHED: "is fetched",
    Reason.DIFFERENTIATED: "a gradient is taken with respect to it",
    Reason.BACKWARD: "part of the backward pass",
    Reason.DRAWN: "holds a random draw that cannot be replayed",
    Reason.LOOSE_DRAW: "a session is open, so this draw cannot be kept out of XLA's clusters, which draw other numbers",
    Reason.CHOICE: "a discrete choice, which rounding could change",
    Reason.BOX: "rounding could move a box over the edge of the image",
    Reason.UNORDERED: "only a CPU is sure to write to a repeated index in the same order again",
    Reason.STATEFUL: "{0} has state or a side effect",
    Reason.UNLISTED: "{0} is not known to be safe to repeat",
    Reason.LOOP: "made by a loop",
    Reason.EXTREME_KEPT: "its maximum or minimum is kept, and the gradient compares the two",
    Reason.EQUALITY: "the gradient tests it for equality",
    Reason.MAY_TEST_EQUALITY: "the gradient may test it for equality",
    Reason.COMPARED: "the gradient compares it with its maximum or minimum",
    Reason.TAKES_EXTREME: "{0} takes its maximum or minimum",
    Reason.MAY_TAKE_EXTREME: "{0} may take its maximum or minimum",
    Reason.SNAPSHOT: "a reference variable's value, before any update",
    Reason.OVERWRITTEN: "the old value of a variable that the forward pass updates",
    Reason.SPARSE_VARIABLE: "a copy of a variable, which every read makes if rows of it are looked up or updated",
    Reason.CALLER_UPDATES: "reads a variable that the function's caller may update",
    Reason.UPDATES_UNKNOWN: "reads a variable whose updates cannot be found",
    Reason.UPDATED_IN_STEP: "reads {0}, which {1} may change during the step",
    Reason.UPDATE_MISSING: "reads {0}, whose update is not in the graph yet",
    Reason.UPDATE_UNORDERED: "reads {0}, whose update may not wait for the backward loop",
    Reason.READS_VARIABLE: "reads a variable",
    Reason.LOOP_MAY_UPDATE: "reads a variable, which the loop may change",
    Reason.LOOP_MAY_UPDATE_REFERENCE: "reads a reference variable that the loop may change",
    Reason.WAITS_FOR_BRANCH: "waits for an op in a branch",
    Reason.WAITS_FOR_EFFECT: "waits for a side effect",
    Reason.HANDED_ON: "handed on to {0} by its forward loop",
    Reason.READ_BY_COPIES: "read by the copies in {0}",
    Reason.IN_CALL: "made by {0}, which is recomputed whole or not at all, and {1} in it is kept: {cause}",
    Reason.STACKED: "stacked by {0}: {cause}",
    Reason.GRADIENT_HIDDEN: (
        "its gradient lies in a call or a cond that cannot be inlined, such as one that gives a target"
    ),
    Reason.LOOP_LEFT: "a loop in a gradient, or one whose gradient lies in another loop or branch, is left as it is",
    Reason.CARRIED: "the state that it carries",
    Reason.ITEM: "an item of its input",
    Reason.SESSION_OPEN: "a session is open, so the loop cannot be given a stack for what this is made from",
    Reason.PIECES: "the result of a region that runs in pieces",
    Reason.NO_AXIS_RULE: "it is not known how to split {0} ({1})",
    Reason.NEEDS_WHOLE: "{0} ({1}) needs it whole",
    Reason.HELD_WHOLE: "{0} is kept: {cause}",
    Reason.IN_BRANCH: "{0} lies in a branch of a cond",
    Reason.TARGET: "{0} is a target, so its op must stay. Pass tf.identity of it instead",
    Reason.ROUNDS_APART: "{0} would be computed twice, and rounding could change a choice that follows from it",
    Reason.CHANGES_FETCH: "a fetch would then need other feeds or side effects",
    Reason.REPEATS_OFTEN: "its rows depend on each other, so the pieces would be computed too often",
    Reason.NO_LOWER: "pieces would not lower the peak by much",
    Reason.CHECKPOINT: "a checkpoint, read by scope {0}",
    Reason.OUTSIDE_SCOPES: "made outside every scope",
    Reason.CHEAPER: "cheaper to hold than to recompute",
    Reason.CHECKPOINT_OR_CHEAPER: "a checkpoint, or cheaper to hold than to recompute",
    Reason.NO_SMALLER: "no larger than what it is made from",
}


def in_words(why: Why) -> str:
    """Return the reason as reports and errors give it."""
    return _WORDS[why.reason].format(*why.names, cause=why.cause and in_words(why.cause))
