import random

import pytest

from freetoken.kv_cache.sequence import TokenSpan
from freetoken.speculative.cost_model import CostModel, HostTime, MachineSpeed, Workload


def test_costs_are_interpolated_and_never_fall():
    cost = CostModel({1: 10, 4: 11, 8: 16})
    assert [cost.seconds(Workload(rows)) for rows in (0, 1, 6, 8, 32, 200)] == pytest.approx([0, 10, 13.5, 16, 64, 400])
    assert CostModel({1: 12, 4: 9}).seconds(Workload(1)) == 9


def test_a_sequence_reads_its_keys_once_and_every_row_meets_them():
    workload = Workload.of_spans([TokenSpan([0] * 3, 100, [], 3), TokenSpan([0], 50, [], 1)])
    assert workload == Workload(4, 150, 350)
    assert CostModel({4: 1}, per_key=0.1, per_pair=0.01).seconds(workload) == pytest.approx(1 + 15 + 3.5)


class Machine:
    def __init__(self):
        self.now = 0.0
        self.speed = MachineSpeed(lambda: self.now)

    def run(self, cost, workload, seconds):
        with cost.measure(workload):
            self.now += seconds


def test_wrong_first_timings_are_corrected_in_use():
    machine, workloads = (
        Machine(),
        [Workload.of_rows(position, rows) for position in (10, 3000) for rows in (1, 3, 4, 6, 8)],
    )
    cost = CostModel({1: 10, 4: 25, 8: 26}, 0.0003, 0.002, machine.speed, is_anchor=True)

    def truth(workload):
        return max(10, 2.5 * workload.num_rows) + 0.001 * workload.num_keys + 0.001 * workload.num_pairs

    for workload in workloads * 300:
        machine.run(cost, workload, truth(workload))
    assert [cost.seconds(workload) * machine.speed.slowdown for workload in workloads] == pytest.approx(
        list(map(truth, workloads)), rel=0.1
    )


def test_a_slow_spell_or_a_stall_does_not_make_one_model_look_dear():
    machine = Machine()
    used, idle = CostModel({1: 10}, machine=machine.speed, is_anchor=True), CostModel({1: 3}, machine=machine.speed)
    for seconds in [20] * 50 + [10] * 50 + [5000] + [10] * 50:
        machine.run(used, Workload(1), seconds)
        assert used.seconds(Workload(1)) / idle.seconds(Workload(1)) == pytest.approx(10 / 3, rel=0.2)


@pytest.mark.parametrize("draft_seconds", [1, 4])
def test_a_draft_models_errors_do_not_bend_the_targets_costs(draft_seconds):
    """If two rows came to look cheap beside three, three would never again be run, and so never be corrected."""
    machine = Machine()
    target = CostModel({1: 16, 4: 28}, machine=machine.speed, is_anchor=True)
    draft = CostModel({1: 2}, machine=machine.speed)
    for _ in range(100):
        machine.run(draft, Workload(1), draft_seconds)
        machine.run(target, Workload(2), 20)
    slowdown = machine.speed.slowdown
    assert [target.seconds(Workload(rows)) * slowdown for rows in (1, 2, 3)] == pytest.approx([16, 20, 24], rel=0.01)
    assert draft.seconds(Workload(1)) * slowdown == pytest.approx(draft_seconds, rel=0.05)


def test_a_row_count_that_is_never_run_is_corrected_with_its_neighbours():
    machine, truth = Machine(), CostModel({1: 16, 4: 28, 16: 110})
    cost = CostModel({1: 16, 4: 28, 16: 60}, machine=machine.speed, is_anchor=True)
    for rows in [2, 4, 16] * 200:
        machine.run(cost, Workload(rows), truth.seconds(Workload(rows)))
    assert cost.seconds(Workload(3)) * machine.speed.slowdown == pytest.approx(24, rel=0.05)


@pytest.mark.parametrize("traffic", [(2, 3, 4, 5), (1, 1, 1, 2, 4), (16, 32)], ids=str)
def test_noise_does_not_make_the_costs_drift(traffic):
    machine, rng, truth = Machine(), random.Random(0), CostModel({1: 10, 4: 10, 8: 20})
    cost = CostModel({1: 10, 4: 10, 8: 20}, machine=machine.speed, is_anchor=True)
    for rows in rng.choices(traffic, k=40_000):
        machine.run(cost, Workload(rows), truth.seconds(Workload(rows)) * rng.lognormvariate(0, 0.1))
    assert [cost.seconds(Workload(rows)) / truth.seconds(Workload(rows)) for rows in traffic] == pytest.approx(
        [1] * len(traffic), abs=0.2
    )


@pytest.mark.parametrize("stalled_sample", [0, 1, 10])
def test_one_stall_barely_moves_the_hosts_time(stalled_sample):
    host_time = HostTime()
    for sample in range(max(stalled_sample + 1, 2)):
        host_time.observe(1000 if sample == stalled_sample else 1)
    assert 1 <= host_time.seconds <= 1.25
