"""`make gpu-check` keeps to its time, and says what became of each job."""

import sys

from tools.gpu_check import TOTAL_SECONDS, Job, Stage, all_stages, run_stages


def test_the_stages_fit_the_limit_and_correctness_comes_before_any_timing(tmp_path):
    stages = all_stages(True, tmp_path)
    assert sum(stage.seconds for stage in stages) <= TOTAL_SECONDS
    titles = [job.title for stage in stages for job in stage.jobs if "benchmarks" in job.command]
    order = [job.title for stage in stages for job in stage.jobs]
    assert order[-len(titles) :] == titles
    assert {"tests", "memcheck", "racecheck", "synccheck"} < set(order)


def test_a_job_that_fails_or_hangs_does_not_stop_the_others(tmp_path):
    def python(title, code, **options):
        return Job(title, [sys.executable, "-c", code], **options)

    stages = [
        Stage(0.1, python("hangs", "import time; time.sleep(600)")),
        Stage(
            120,
            python("fails", "raise SystemExit('the reason')"),
            python("lacks a package", "", package="no_such_package"),
            Job("lacks a program", [tmp_path / "missing"]),
            python("works", ""),
        ),
    ]
    assert not run_stages(stages, tmp_path / "report.md")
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
