"""What `make` shows while it installs."""

import subprocess

from tests.support.programs import ROOT


def test_a_silent_install_is_shown_to_be_alive_and_keeps_its_lines_and_its_exit_code():
    script = "echo Requirement already satisfied: a; printf 'Building '; read; printf 'b\\nfailed' >&2; exit 3"
    command = [ROOT / "tests/show-progress", "bash", "-c", script]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout.readline().startswith("  ... still working (")
        rest, _ = process.communicate("\n")
    assert [line for line in rest.splitlines() if "still working" not in line] == ["Building b", "failed"]
    assert process.returncode == 3
