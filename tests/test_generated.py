"""Random kernels get the verdict that their generator predicts, with every check and with each level of removal.

The audit keeps the checks that were proved needless, and fails the run if one of them ever fires.

CAPSAN_TEST_SEEDS names other seeds to try, as in "10 11 12".
"""

import os

import pytest
from generated import plans
from support import TESTS

SEEDS = [int(seed) for seed in os.environ.get("CAPSAN_TEST_SEEDS", "1").split()]
KERNELS = 60
STORIES = 7


@pytest.fixture(scope="module", params=SEEDS)
def batch(request, nvcc):
    subjects = plans.subjects(request.param, KERNELS)
    return subjects, nvcc.build_text(plans.program(subjects), f"-I{TESTS / 'generated'}", "-w")


def write_plan(subjects, story, path):
    """Returns each launch's kernel and outcome, in order."""
    steps = [(number, outcome) for number, subject in enumerate(subjects) for outcome in subject.story(story)]
    lines = (plans.plan_line(number, subjects[number].kernel, outcome.launch) for number, outcome in steps)
    path.write_text("".join(lines))
    return [(subjects[number].kernel, outcome) for number, outcome in steps]


def disagreements(steps, run):
    found = {}
    for finding in run.findings:
        found.setdefault(finding["launch"]["number"], set()).add(finding["kind"])
    checksums = run.stdout.split()
    assert len(checksums) == len(steps), run
    for number, ((kernel, outcome), checksum) in enumerate(zip(steps, checksums, strict=True), 1):
        kinds = found.get(number, set())
        if kinds - outcome.kinds or bool(kinds) != bool(outcome.kinds):
            problem = f"expected {outcome.kinds or 'no finding'}, found {kinds or 'none'}"
        elif not kinds and int(checksum) != outcome.checksum:
            problem = "the result is wrong"
        else:
            continue
        yield f"launch {number}, where {outcome.launch.change}: {problem}\n{outcome.launch}\n{kernel.cuda()}"


def test_the_generator_predicts_native_results(batch, capsan, tmp_path):
    subjects, program = batch
    steps = write_plan(subjects, 0, tmp_path / "plan")
    run = capsan.native(program, tmp_path / "plan")
    assert [int(word) for word in run.stdout.split()] == [outcome.checksum for _, outcome in steps], run


def test_every_sort_of_bug_is_planted(batch):
    subjects, _ = batch
    bugs = [outcome for subject in subjects for story in range(STORIES) for outcome in subject.story(story)[-1:]]
    changes = " ".join(bug.launch.change for bug in bugs if bug.kinds)
    for change in ["is shorter", "is freed", "passed lower", "index holds", "mask holds", "n is", "k is", "grid is"]:
        assert change in changes


@pytest.mark.parametrize("removal", ["none", "static", "eager", "audit"])
def test_verdicts_match_the_generator(batch, capsan, tmp_path, removal):
    subjects, program = batch
    for story in range(STORIES):
        steps = write_plan(subjects, story, tmp_path / "plan")
        run = capsan.run(program, tmp_path / "plan", env={"CAPSAN_TEST_REMOVAL": removal})
        wrong = list(disagreements(steps, run))
        assert not wrong, f"{len(wrong)} in story {story}:\n\n" + "\n\n".join(wrong[:3])
        assert (run.status, run.coverage["unchecked_launches"]) == (int(bool(run.findings)), 0), run
        if removal in ("none", "eager"):
            assert (run.coverage["proved_launches"] > len(steps) // 5) == (removal == "eager"), run.coverage
