"""What a measured process is told to do next."""

import pytest
from captures import recording_of

from memleak.analysis.review import Instruction, Reviewer, in_lockstep
from memleak.capture.records import Role, Stop


@pytest.mark.parametrize(("steps", "stop"), [(64, None), (128, Stop.SETTLED)])
def test_a_flat_workload_stops_once_it_may_pass(steps, stop):
    instruction = Reviewer().instruct(recording_of(steps))
    assert (instruction.stop, instruction.trace, instruction.diagnose) == (stop, [], [])


def test_a_script_is_never_stopped():
    assert Reviewer().instruct(recording_of(2048, role=Role.SCRIPT)).stop is None


@pytest.mark.parametrize(("steps", "diagnosed"), [(16, []), (32, ["tensor"])])
def test_growth_is_traced_at_once_and_diagnosed_once_it_is_more_than_warm_up(steps, diagnosed):
    instruction = Reviewer().instruct(recording_of(steps, tensor=lambda step: 4 * step))
    assert (instruction.trace, [suspect.name for suspect in instruction.diagnose]) == (["cpu"], diagnosed)


@pytest.mark.parametrize(
    ("wanted", "told"),
    [
        ([Stop.SETTLED, None], [None, None]),
        ([Stop.SETTLED, Stop.SETTLED], [Stop.SETTLED, Stop.SETTLED]),
        ([Stop.TIME, None], [Stop.TIME, Stop.PEER]),
    ],
)
def test_ranks_stop_together(wanted, told):
    instructions = in_lockstep([Instruction(5, stop=wanted[0]), Instruction(9, stop=wanted[1])])
    assert [(one.stop, one.wait) for one in instructions] == [(stop, 5) for stop in told]
