import argparse
import math

import pytest

from shoal import _host, _settings
from shoal._cli import run
from tests.support.programs import run_shoal


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("SHOAL_TRANSPORT", "udp"),
        ("SHOAL_DEADLOCK", "ignore"),
        ("SHOAL_DROP_IN", "2"),
        ("SHOAL_PEER_TIMEOUT", "1m"),
        ("SHOAL_PEER_TIMEOUT", "0"),
        ("SHOAL_PEER_TIMEOUT", "nan"),
    ],
)
def test_a_bad_setting_is_named_with_its_value_and_a_cure(monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    with pytest.raises(ValueError, match=f"{name} is '{value}'. Set it to"):
        _settings.check()


def test_case_and_spaces_do_not_matter_and_empty_is_unset(monkeypatch):
    monkeypatch.setenv("SHOAL_TRANSPORT", " TCP ")
    monkeypatch.setenv("SHOAL_PEER_TIMEOUT", "")
    monkeypatch.setenv("SHOAL_SECRET", "Two Words\r\n")
    assert (_settings.transport(), _settings.peer_timeout_s(), _settings.secret()) == ("tcp", 60, b"Two Words")


@pytest.mark.parametrize(("words", "on"), [("1 true yes on", True), ("0 false no off", False)])
def test_a_switch_takes_the_usual_words_however_they_are_written(monkeypatch, words, on):
    for word in words.split():
        for text in word, word.upper(), f" {word.title()}\r\n":
            monkeypatch.setenv("SHOAL_DROP_IN", text)
            monkeypatch.setenv("PET_STANDALONE", text)
            run.add_arguments(parser := argparse.ArgumentParser())
            assert (_settings.drop_in(), parser.parse_args(["train.py"]).standalone) == (on, on)


@pytest.mark.parametrize("name", ["SHOAL_DROP_IN", "PET_DROP_IN"])
def test_the_launcher_starts_nothing_with_a_bad_switch(monkeypatch, name):
    monkeypatch.setenv(name, "ture")
    done = run_shoal("run", "-n", 1, "--no-python", "echo", "started")
    assert (done.returncode, done.stdout) == (1, "")
    assert done.stderr.startswith(f"shoal run: {name} is 'ture'. Set it to")


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("0::/a/b", {"a/cpu.max": "150000 100000", "a/b/cpu.max": "max 100000"}, 1.5),
        ("0::/", {"cpu.max": "max 100000"}, math.inf),
        (
            "4:cpu,cpuacct:/x",
            {"cpu,cpuacct/x/cpu.cfs_quota_us": "50000", "cpu,cpuacct/x/cpu.cfs_period_us": "100000"},
            0.5,
        ),
        ("4:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, math.inf),
    ],
)
def test_the_tightest_cgroup_quota_counts(tmp_path, membership, files, cores):
    for name, content in {**files, "membership": membership}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content + "\n")
    assert _host.cpu_quota(tmp_path, tmp_path / "membership") == cores
