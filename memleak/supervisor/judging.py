"""Gets the outcome of a rank that has ended, whatever has gone wrong in memleak itself."""

import contextlib
from dataclasses import replace

from memleak.analysis.ranks import Outcome, outcome_of
from memleak.analysis.review import log
from memleak.analysis.verdict import unjudged
from memleak.capture.records import Ending, Plan
from memleak.supervisor.tree import Tree
from memleak.system.faults import describe_fault


def judge_ended(plan: Plan, tree: Tree | None, ending: Ending) -> Outcome:
    """There is no `tree` if a fault came before the rank's start."""
    if tree is None:
        return Outcome(unjudged(plan, None, ending.fault), ending)
    recording = None
    try:
        recording, children = tree.folder.read_captures()
        log(recording, f"the process was ended by: {ending.cause.value}")
        ending = replace(ending, stack=ending.stack or tree.folder.last_stack())
        return outcome_of(recording, children, ending)
    except Exception as error:
        return Outcome(unjudged(plan, recording, describe_fault(error)), ending)
    finally:
        # This only serves a later `memleak report`, so a full disk must not cost the report of now.
        with contextlib.closing(tree.lock), contextlib.suppress(Exception):
            tree.folder.write_ending(ending)
