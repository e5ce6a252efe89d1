"""`make gpu-check` keeps to its time, and says what became of each job."""

import json
import sys
from collections import Counter

from tools import gpu_check
from tools.gpu_check import Job, Step, all_steps, run_steps


def python(title, code, **options):
    return Job(title, [sys.executable, "-c", code], **options)


def results_in(folder):
    assert sorted(each.name for each in folder.iterdir()) == ["report.md", "results.json"]
    return json.loads((folder / "results.json").read_text())


def test_each_stage_fits_one_command_and_correctness_comes_before_any_timing():
    steps, seconds = all_steps(True), Counter()
    for step in steps:
        seconds[step.stage] += step.seconds
    assert max(seconds.values()) <= gpu_check.LIMIT_SECONDS
    assert seconds["build"] + seconds["kernels"] + seconds["suite"] <= gpu_check.LIMIT_SECONDS
    jobs = [job for step in steps for job in step.jobs]
    timed = [job for job in jobs if "benchmarks" in job.command]
    assert jobs[-len(timed) :] == timed
    titles = [job.title for job in jobs]
    assert len(set(titles)) == len(titles)
    assert titles.index("kernel tests") < titles.index("other tests")
    assert {"memcheck", "racecheck", "synccheck"} < set(titles)


def test_the_tests_and_suites_that_it_names_exist():
    suites = {job.command[3] for step in all_steps(True) for job in step.jobs if job.has_figures}
    paths = [f"benchmarks/suites/{suite}.py" for suite in suites]
    paths += gpu_check.FIRST_TESTS + gpu_check.SKIPPED_TESTS
    assert [path for path in paths if not (gpu_check.ROOT / path).exists()] == []


def test_a_job_that_fails_or_hangs_does_not_stop_the_others(tmp_path):
    steps = [
        Step("a", 0.1, python("hangs", "import time; time.sleep(600)")),
        Step(
            "b",
            120,
            python("fails", "raise SystemExit('the reason')"),
            python("lacks a package", "", package="no_such_package"),
            Job("lacks a program", [tmp_path / "missing"]),
            python("works", ""),
        ),
    ]
    assert not run_steps(steps, tmp_path, 200)
    report = (tmp_path / "report.md").read_text()
    for words in [
        "hangs | OUT OF TIME",
        "fails | FAILED",
        "the reason",
        "lacks a package | NOT INSTALLED",
        "needs no_such_package",
        "lacks a program | NOT INSTALLED",
        "works | passed",
    ]:
        assert words in report


def test_a_job_that_runs_out_of_time_keeps_what_it_had_found(tmp_path):
    script = """
        trap 'echo its summary; exit' INT
        echo '{"rows": [1]}' >"$2"
        while true; do sleep 1; done
    """
    job = Job("slow", ["sh", "-c", script, "sh"], has_figures=True)
    assert not run_steps([Step("a", 2, job)], tmp_path, 2)
    found = results_in(tmp_path)["slow"]
    assert found["verdict"] == "OUT OF TIME"
    assert found["figures"] == {"rows": [1]} and "its summary" in found["output"]


def test_an_early_failure_outlasts_long_output():
    output = "[gw0] FAILED test_early\n" + "[gw1] PASSED test_other\ntest_next\n" * 5000
    lines = gpu_check.shortened(output).splitlines()
    assert lines[:2] == ["5000 tests passed.", "[gw0] FAILED test_early"]
    assert len(lines) < 3000


def test_stages_that_do_not_fit_are_left_for_a_command_that_adds_to_the_results(tmp_path, capsys):
    def verdicts():
        return {title: each["verdict"] for title, each in results_in(tmp_path).items()}

    build, later = Step("build", 60, python("one", "")), Step("later", 100, python("two", ""))
    assert not run_steps([build, later], tmp_path, 90)
    assert verdicts() == {"one": "passed", "two": "NOT RUN"}
    assert 'ARGS="later"' in capsys.readouterr().out
    assert run_steps([later], tmp_path, 90)
    assert verdicts() == {"one": "passed", "two": "passed"}
    # What was found with an earlier build says nothing about this one.
    assert run_steps([build], tmp_path, 90)
    assert verdicts() == {"one": "passed"}
