from memleak.agent.diagnosis.sites import Census, growing_places, has_fallen
from memleak.model.places import Place

STEPS = [4, 8, 12, 18, 27, 40, 50, 64, 80, 100, 128]


def place(name):
    return Place((name, 1, "f"), False)


def censuses(**sizes):
    return [Census(step, {place(name): size(step) for name, size in sizes.items()}, {}) for step in STEPS]


def test_only_the_line_that_keeps_growing_is_blamed():
    taken = censuses(
        leak=lambda step: 12 * step,
        epoch=lambda step: 256 * (step % 60),
        late_name=lambda step: 40_960 * (step > 60),
        gradients=lambda step: 10**6,
    )
    ((blamed, growth),) = growing_places(taken).items()
    assert (blamed, growth.per_step, growth.is_exact) == (place("leak"), 12, True)
    assert has_fallen(taken) and not has_fallen(censuses(leak=lambda step: 12 * step))


def test_a_single_rise_is_blamed_when_nothing_else_grows():
    assert list(growing_places(censuses(rare=lambda step: 4096 * (step > 90)))) == [place("rare")]
