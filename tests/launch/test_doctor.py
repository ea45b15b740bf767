"""`shoal doctor` on this host. Its checks of a link are in test_networks.py."""

import os
from importlib import metadata

import pytest

from shoal._core import engine


def findings(doctor):
    return {line[6:18].strip(): (line[:5].strip(), line[19:]) for line in doctor.out.splitlines()}


def test_doctor_reports_this_host(launchers):
    found = findings(launchers.shoal("doctor", under=["taskset", "-c", min(os.sched_getaffinity(0))]).succeeded())
    assert found["torch"] == ("ok", metadata.version("torch"))
    assert found["vector path"] == ("ok", engine.vector_path())
    assert found["cores"][1].startswith(f"1 (1 of {os.cpu_count()} CPUs allowed")


def test_doctor_warns_of_low_limits_and_too_many_threads(launchers):
    doctor = launchers.shoal("doctor", under=["prlimit", "--nofile=256:256"], env={"OMP_NUM_THREADS": "9999"})
    found = findings(doctor.succeeded())
    assert found["open files"] == ("warn", "256 may be too few for a large job. Try: ulimit -n 4096")
    assert found["cores"][0] == "warn"


@pytest.mark.parametrize("name", ["SHOAL_INTERFACE", "SHOAL_PEER_TIMEOUT"])
def test_doctor_fails_on_a_bad_setting(launchers, name):
    doctor = launchers.shoal("doctor", env={name: "nonsense"})
    assert doctor.code == 1
    assert findings(doctor)["settings"][1].startswith(f"{name} is 'nonsense'. Set it to")


def test_doctor_fails_on_a_torch_that_shoal_does_not_accept(launchers):
    record = launchers.folder / "torch-2.4.1.dist-info"
    record.mkdir()
    (record / "METADATA").write_text("Name: torch\nVersion: 2.4.1\n")
    doctor = launchers.shoal("doctor", env={"PYTHONPATH": str(launchers.folder)})
    assert doctor.code == 1
    assert findings(doctor)["torch"][1].startswith("2.4.1. Run: pip install 'torch")
