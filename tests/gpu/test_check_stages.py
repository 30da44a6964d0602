"""The stage runner of `make gpu-check`. These tests need no GPU."""

import re
import subprocess
from pathlib import Path

import psutil
import pytest

from tests.support.server import wait_until

# Like a benchmark's server, the child has its own session. Both processes ignore SIGINT.
HANGING_COMMAND = """bash -c 'trap "" INT; setsid sleep 600 & echo pid $!; wait'"""


def start_script(script):
    stages_path = Path(__file__).with_name("stages.sh")
    command = ["bash", "-uo", "pipefail", "-c", f'source "$0"; {script}', stages_path]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True)


def wait_for_child_exit(output):
    pid = int(re.search(r"\[hanging\] pid (\d+)", output)[1])

    def has_exited():
        try:
            return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    wait_until(has_exited)


def test_each_stage_is_reported_after_failure_and_timeout():
    with start_script(
        f"run_stage hanging 2 {HANGING_COMMAND} & run_stage failing 60 bash -c 'exit 3'; wait;"
        "run_stage passing 60 echo result; print_summary hanging failing passing skipped"
    ) as process:
        output = process.communicate()[0]
    assert process.returncode == 1
    assert "[passing] result" in output
    assert re.sub(r" after \d+ s", "", output).splitlines()[-4:] == [
        "hanging: TIMED OUT",
        "failing: FAILED with status 3",
        "passing: passed",
        "skipped: NOT RUN",
    ]
    wait_for_child_exit(output)


def test_exit_status_is_zero_if_every_stage_passes():
    with start_script("run_stage passing 60 true && print_summary passing") as process:
        process.communicate()
    assert process.returncode == 0


def test_deadline_is_percentage_of_remaining_time():
    script = "unset EPOCHSECONDS; EPOCHSECONDS=$((start_time + 100)); compute_deadline 500 25"
    with start_script(script) as process:
        assert process.communicate()[0] == "200\n"


@pytest.mark.parametrize("suffix", ["", "& wait"])
def test_terminating_the_script_kills_running_stages(suffix):
    with start_script(f"run_stage hanging 600 {HANGING_COMMAND} {suffix}") as process:
        first_line = process.stdout.readline()
        process.terminate()
        process.communicate()
    assert process.returncode == 130
    wait_for_child_exit(first_line)
