"""A free that overtakes work is reported exactly if that work used the buffer, and otherwise coverage says why not."""

import pytest
from support import TESTS

SOURCE = TESTS / "runtime" / "overtaking.cu"
SCENARIOS = {
    "only_an_earlier_launch_used_it": "store_when",
    "given_to_one_launch_and_loaded_by_another": "through",
    "the_owner_loaded_it_afterwards": "through",
    "its_stream_is_destroyed": "through",
    "use_depends_on_data": "store_if",
    "node_may_not_use_its_argument": "store_if",
    "node_was_proved": "store_when",
    "node_loaded_the_pointer": "through",
    "replays_in_two_streams": "store_when",
}


@pytest.fixture(scope="module")
def program(nvcc):
    return nvcc.build(SOURCE)


@pytest.mark.parametrize("removal", ["default", "eager"])
@pytest.mark.parametrize("scenario", SCENARIOS)
def test_only_a_use_is_reported(capsan, program, scenario, removal):
    env = {"CAPSAN_TEST_REMOVAL": removal}
    legal = capsan.run(program, scenario, env=env)
    legal.assert_clean()
    assert legal.caveats == {}, legal
    assert (legal.coverage["proved_launches"] > 0) or scenario != "node_was_proved", legal
    run = capsan.run(program, scenario, "bug", env=env)
    finding = run.assert_found("use-after-free", SOURCE, f"<- {SCENARIOS[scenario]}")
    assert (len(run.findings), finding["failed"]) == (1, "stream-order"), run


def test_each_of_thousands_of_frees_is_reported_or_counted(capsan, program):
    run = capsan.run(program, "thousands_of_objects")
    found = run.assert_found("use-after-free", SOURCE, "<- through")["count"]
    assert found + run.caveats.get("unjudged-free", 0) == int(run.stdout), run
    assert found > 0.9 * int(run.stdout), run


@pytest.mark.parametrize(
    "scenario",
    [
        "launch_before_the_second_stream",
        "argument_before_the_second_stream",
        "use_is_crowded_out",
        "loader_is_crowded_out",
    ],
)
def test_a_free_with_no_record_is_counted(capsan, program, scenario):
    assert capsan.run(program, scenario).caveats == {}
    run = capsan.run(program, scenario, "bug")
    assert (run.findings, run.caveats) == ([], {"unjudged-free": 1}), run
    assert "1 free not ordered after kernels that may have used the buffer" in run.stderr
