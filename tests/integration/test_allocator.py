"""The counting allocator's stacks and table, each in a process of its own."""

import textwrap

import pytest
from support import python

PRELUDE = """
import json, os, sys, threading, torch
from memleak.agent.probes.base import Meter
from memleak.agent.probes.registry import cpu_probe, probe_for
from memleak.system.stacks import stack_of

made = []

def allocate():
    made.append((torch.empty(8), stack_of(sys._getframe())))

def print_stacks():
    noted = {block.address: block.stack for block in cpu_probe().blocks()}
    print(json.dumps([[noted[tensor.data_ptr()], stack] for tensor, stack in made]), flush=True)
"""


def program(code):
    """Python's debug allocator overwrites what is freed, so a use after that shows."""
    return python(PRELUDE + textwrap.dedent(code), env={"PYTHONMALLOC": "debug"}, timeout=200)


def assert_stacks_are_pythons(code, count):
    pairs = program(code)
    assert len(pairs) == count
    for noted, expected in pairs:
        assert noted == expected


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.cuda)])
def test_a_thread_may_draw_samples_while_another_saves_the_generators_state(device):
    names = program(
        f"""
        import faulthandler

        cpu_probe()
        weights, batches, probe = torch.rand(4096, device="{device}"), [], probe_for("{device}")
        save_state = torch.cuda.get_rng_state if weights.is_cuda else torch.get_rng_state
        torch.multinomial(weights, 64, replacement=True)

        def sample():
            for _ in range(200):  # on the CPU, this allocates under the generator's lock
                batches.append(torch.multinomial(weights, 64, replacement=True))

        probe.start_tracing()
        sys.setswitchinterval(1e-5)
        faulthandler.dump_traceback_later(30, exit=True)
        sampler = threading.Thread(target=sample)
        sampler.start()
        while sampler.is_alive():
            save_state()  # holds the GIL while it waits for that lock
        print(json.dumps([stack[0][2] for stack in probe.bytes_by_stack()]))
        """
    )
    assert names == ["sample"]


def test_stacks_equal_pythons_own():
    assert_stacks_are_pythons(
        """
        import asyncio

        class Built:
            def __init__(self):
                allocate()

        class Backward(torch.autograd.Function):
            forward = staticmethod(lambda context, tensor: tensor.clone())
            backward = staticmethod(lambda context, gradient: allocate() or gradient)

        def inner():
            try:
                yield allocate()
            except KeyError:
                yield allocate()

        def outer():
            yield from inner()

        async def task():
            await asyncio.sleep(0)
            allocate()

        cpu_probe().start_tracing()
        for _ in range(100):  # once it is specialised, this call has a shim frame
            Built()
        generator = outer()
        next(generator)
        generator.throw(KeyError())
        asyncio.run(task())
        sorted([0], key=lambda _: allocate())
        Backward.apply(torch.ones((), requires_grad=True)).backward()
        exec(compile("def größe(): allocate()\\ngröße()", "模型/🔥\\udcff.py", "exec"))
        thread = threading.Thread(target=allocate)
        thread.start()
        thread.join()
        print_stacks()
        """,
        count=107,
    )


@pytest.mark.slow
def test_stacks_pass_through_the_frames_of_compiled_code():
    assert_stacks_are_pythons(
        """
        uncompiled = torch.compiler.disable(allocate)

        @torch.compile(backend="eager")
        def step(tensor):
            tensor = tensor + 1
            uncompiled()
            return tensor * 2

        cpu_probe().start_tracing()
        for _ in range(3):
            step(torch.ones(2))
        print_stacks()
        """,
        count=3,
    )


def test_code_that_dies_keeps_its_stack_until_tracing_ends():
    assert_stacks_are_pythons(
        """
        import weakref

        cpu_probe().start_tracing()
        for number in range(200):  # each would take the address of an earlier one
            code = compile("\\n" * (number % 7) + "allocate()", f"cell{number}", "exec")
            exec(code)
        last = weakref.ref(code)
        del code
        print_stacks()
        cpu_probe().stop_tracing()
        assert last() is None
        """,
        count=200,
    )


def test_stacks_may_be_read_while_another_thread_ends_tracing():
    names = program(
        """
        probe, names = cpu_probe(), set()

        def trace_in_spells():
            for _ in range(2000):
                probe.start_tracing()
                for _ in range(10):
                    exec(compile("made.append(torch.empty(8))", "cell", "exec"))
                os.sched_yield()
                probe.stop_tracing()
                made.clear()

        sys.setswitchinterval(1e-6)
        tracer = threading.Thread(target=trace_in_spells)
        tracer.start()
        while tracer.is_alive():
            names.update(block.stack[0] for block in probe.blocks() if block.stack)
        print(json.dumps(list(names)))
        """
    )
    assert names == [["cell", 1, "<module>"]]


def test_a_deep_stack_keeps_its_innermost_frames():
    [(noted, expected)] = program(
        """
        def descend(levels):
            if levels:
                return descend(levels - 1)
            cpu_probe().start_tracing()
            allocate()

        descend(400)
        print_stacks()
        """
    )
    assert noted == expected[:256]


def test_a_forked_child_traces_only_once_it_asks():
    (before, _), (noted, expected) = program(
        """
        cpu_probe().start_tracing()
        if not os.fork():
            allocate()
            assert not cpu_probe().bytes_by_stack()
            cpu_probe().stop_tracing()
            cpu_probe().start_tracing()
            allocate()
            print_stacks()
            os._exit(0)
        assert os.wait()[1] == 0
        """
    )
    assert (before, noted) == ([], expected)


def test_frames_are_left_alone_once_python_is_exiting():
    (noted, expected), (at_exit, _) = program(
        """
        import atexit

        atexit.register(lambda: (allocate(), print_stacks()))  # runs after the probe's own handler
        cpu_probe().start_tracing()
        allocate()
        """
    )
    assert (noted, at_exit) == (expected, [])


@pytest.mark.parametrize(
    "layouts",
    [
        pytest.param("[None]", id="unknown"),
        pytest.param("[(*right[:i], right[i] + 8, *right[i + 1 :]) for i in range(5)]", id="shifted"),
        pytest.param("[(1 << 60,) * 8, (8,) * 8, (0,) * 8]", id="wild"),
    ],
)
def test_without_the_right_layout_it_counts_and_says_that_sites_are_missing(layouts):
    outcomes = program(
        f"""
        from memleak.agent.probes import cpu

        right, outcomes = cpu._FRAME_LAYOUTS[sys.version_info[:2]], []
        for layout in {layouts}:
            cpu._FRAME_LAYOUTS[sys.version_info[:2]] = layout
            probe = cpu.CountingProbe()
            probe.start_tracing()
            before = probe.host_bytes()
            allocate()
            outcomes.append([probe.host_bytes() - before, len(probe.bytes_by_stack()), probe.caveat])
        print(json.dumps(outcomes))
        """
    )
    assert outcomes
    for counted, stacks, caveat in outcomes:
        assert (counted, stacks) == (32, 0) and "no allocation sites" in caveat


def test_the_table_holds_exactly_the_live_blocks_as_threads_allocate_and_free():
    listed, expected, counters = program(
        """
        import random

        def churn(seed):
            choices, kept = random.Random(seed), {}
            for _ in range(20_000):
                kept[choices.randrange(3000)] = torch.empty(choices.randrange(1, 500), dtype=torch.uint8)
                kept.pop(choices.randrange(6000), None)
            made.extend(kept.values())

        probe = cpu_probe()
        before = probe.blocks()
        threads = [threading.Thread(target=churn, args=[seed]) for seed in range(3)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        listed = sorted(block[:2] for block in probe.blocks())
        expected = [(tensor.data_ptr(), len(tensor)) for tensor in made] + [block[:2] for block in before]
        print(json.dumps([listed, sorted(expected), Meter(probe).read()]))
        """
    )
    live, _, blocks = counters
    assert len(expected) > 5000 and listed == expected
    assert (live, blocks) == (sum(size for _, size in expected), len(expected))
