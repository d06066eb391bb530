import itertools

from quant.algorithms.allocation import Option, allocate


def test_widths_are_the_best_within_the_budget():
    options = {
        harm: [Option(bits, harm / (2**bits - 1) ** 2) for bits in range(2, 9)] for harm in (1, 30, 400)
    }
    within = (each for each in itertools.product(*options.values()) if sum(one.size for one in each) <= 12)
    best = min(within, key=lambda each: sum(one.harm for one in each))
    assert tuple(options[key][index] for key, index in allocate(options, 12).items()) == best


def test_a_poor_option_is_passed_over_but_serves_when_the_better_one_does_not_fit():
    options = {"a": [Option(1, 10), Option(2, 9.9), Option(4, 1)], "b": [Option(1, 10), Option(4, 5)]}
    assert allocate(options, 5) == {"a": 2, "b": 0}
    assert allocate(options, 4) == {"a": 1, "b": 0}
