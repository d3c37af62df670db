"""Free sizes must compute what whole numbers do."""

import operator
import random

from calib.backends.tvm.sizes import axes_in, evaluate, expression, free_axis, size_of, smaller


def test_equal_sizes_are_equal_however_they_came_about():
    past, tokens = free_axis("past"), free_axis("tokens")
    assert past + tokens - past == tokens
    assert (past + tokens) * 12 // 4 == tokens * 3 + 3 * past
    assert past * tokens * 6 // (tokens * 2) == 3 * past
    assert ((tokens - 1) // 2 + 1 - 1) // 2 + 1 == (tokens + 3) // 4
    assert tokens // 2 * 2 != tokens != free_axis("tokens")


def test_random_formulas_have_the_values_of_plain_numbers():
    draw = random.Random(0)
    steps = (operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod, smaller)
    for _ in range(200):
        known = [(free_axis(name), draw.randint(1, 40)) for name in "ab"]
        values = {axes_in(size)[0]: value for size, value in known}
        known += [(number, number) for number in (2, 3, 4, -2)]
        for step in draw.choices(steps, k=6):
            (a, x), (b, y) = draw.choice(known[:2] + known[6:]), draw.choice(known)
            if y:
                known.append((step(a, b), step(x, y)))
        for size, value in known:
            assert evaluate(size, values.__getitem__) == value
            assert evaluate(size_of(expression(size)), values.__getitem__) == value
