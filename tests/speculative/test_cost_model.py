import random

import pytest

from freetoken.engine.model_runner import Span
from freetoken.speculative.cost_model import Load, Pace, StepCost


def test_costs_are_interpolated_and_never_fall():
    cost = StepCost({1: 10, 4: 11, 8: 16})
    assert [cost(Load(rows)) for rows in (0, 1, 6, 8, 32, 200)] == pytest.approx([0, 10, 13.5, 16, 64, 400])
    assert StepCost({1: 12, 4: 9})(Load(1)) == 9


def test_a_sequence_reads_its_keys_once_and_every_row_meets_them():
    load = Load.of([Span([0] * 3, 100, [], 3), Span([0], 50, [], 1)])
    assert load == Load(4, 150, 350)
    assert StepCost({4: 1}, per_key=0.1, per_pair=0.01)(load) == pytest.approx(1 + 15 + 3.5)


class Machine:
    def __init__(self):
        self.now = 0.0
        self.pace = Pace(lambda: self.now)

    def run(self, cost, load, seconds):
        with cost.timing(load):
            self.now += seconds


def test_wrong_first_timings_are_corrected_in_use():
    machine, loads = Machine(), [Load.at(position, rows) for position in (10, 3000) for rows in (1, 3, 4, 6, 8)]
    cost = StepCost({1: 10, 4: 25, 8: 26}, 0.0003, 0.002, machine.pace, anchor=True)

    def truth(load):
        return max(10, 2.5 * load.rows) + 0.001 * load.keys + 0.001 * load.pairs

    for load in loads * 300:
        machine.run(cost, load, truth(load))
    assert [cost(load) * machine.pace.factor for load in loads] == pytest.approx(list(map(truth, loads)), rel=0.1)


def test_a_slow_spell_or_a_stall_does_not_make_one_model_look_dear():
    machine = Machine()
    used, idle = StepCost({1: 10}, pace=machine.pace, anchor=True), StepCost({1: 3}, pace=machine.pace)
    for seconds in [20] * 50 + [10] * 50 + [5000] + [10] * 50:
        machine.run(used, Load(1), seconds)
        assert used(Load(1)) / idle(Load(1)) == pytest.approx(10 / 3, rel=0.2)


@pytest.mark.parametrize("traffic", [(2, 3, 4, 5), (1, 1, 1, 2, 4), (16, 32)], ids=str)
def test_noise_does_not_make_the_costs_drift(traffic):
    machine, rng, truth = Machine(), random.Random(0), StepCost({1: 10, 4: 10, 8: 20})
    cost = StepCost({1: 10, 4: 10, 8: 20}, pace=machine.pace, anchor=True)
    for rows in rng.choices(traffic, k=40_000):
        machine.run(cost, Load(rows), truth(Load(rows)) * rng.lognormvariate(0, 0.1))
    assert [cost(Load(rows)) / truth(Load(rows)) for rows in traffic] == pytest.approx([1] * len(traffic), abs=0.2)
