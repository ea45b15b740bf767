"""`shoal run` takes what torchrun takes, and acts on it or says that it does not. torchrun is the reference."""

import argparse
import os
import re
import sys
from pathlib import Path

import pytest
import torch.distributed.run as torchrun
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, Std

from shoal._cli import run
from shoal._launch import without_effect
from tests.support.programs import ROOT

THEIRS = [action for action in torchrun.get_args_parser()._actions if action.option_strings and action.dest != "help"]
# For each option that takes a value, one that is not its default.
VALUES = {
    "nnodes": "2:3",
    "nproc_per_node": "3",
    "rdzv_backend": "c10d",
    "rdzv_endpoint": "localhost:7",
    "rdzv_id": "job",
    "rdzv_conf": "join_timeout=7",
    "max_restarts": "2",
    "monitor_interval": "5",
    "start_method": "fork",
    "event_log_handler": "console",
    "role": "trainer",
    "log_dir": "logs",
    "redirects": "3",
    "tee": "0:1",
    "local_ranks_filter": "1",
    "duplicate_stdout_filters": "a,,b,c",
    "duplicate_stderr_filters": " error: ",
    "node_rank": "1",
    "master_addr": "127.0.0.2",
    "master_port": "7",
    "local_addr": "localhost",
    "logs_specs": "mine",
    "numa_binding": "socket",
    "signals_to_handle": "SIGTERM,SIGUSR1",
    "shutdown_timeout": "7",
    "log_line_prefix_template": "${rank}: ",
    "print_completion": "zsh",
}


def our_parser():
    run.add_arguments(parser := argparse.ArgumentParser(allow_abbrev=False))
    return parser


@pytest.fixture
def spec_of(capsys):
    """The Spec of a command line, and what the launcher says of it."""

    def parse(*words, script=sys.executable, **variables):
        with pytest.MonkeyPatch.context() as patch:
            for name, value in variables.items():
                patch.setenv(name, value)
            args = our_parser().parse_args([*words, script])
            spec = run.to_spec(args)
            without_effect.say_of_the_rest(args)
        return spec, capsys.readouterr().err

    return parse


def words_for(action, spelling):
    return [spelling] if action.nargs == 0 else [spelling, VALUES[action.dest]]


def test_every_spelling_and_abbreviation_that_torchrun_takes_means_the_same_option():
    theirs, ours, taken = torchrun.get_args_parser(), our_parser(), set()
    theirs.error = theirs.exit = lambda *_: sys.exit()  # quietly
    for action in THEIRS:
        expected = ours.parse_args([*words_for(action, action.option_strings[-1]), "a.py"])
        assert getattr(expected, action.dest) not in (None, False)
        for start in {name[:end] for name in action.option_strings for end in range(2, len(name) + 1)} - {"--"}:
            try:
                understood = theirs.parse_args([*words_for(action, start), "a.py"])
            except SystemExit:
                continue
            if getattr(understood, action.dest) != action.default and understood.training_script == "a.py":
                taken.add(start)
                assert ours.parse_args([*words_for(action, start), "a.py"]) == expected, start
                if action.nargs != 0:
                    assert ours.parse_args([f"{start}={VALUES[action.dest]}", "a.py"]) == expected, start
    assert {"--nnode", "--nproc_per", "--rdzv-e", "--stand", "-r", "--virtual_local_rank"} <= taken
    with pytest.raises(SystemExit, match="0"):
        ours.parse_args(["--he"])


def test_what_follows_the_script_is_its_own_however_it_looks():
    words = ["a.py", "--r", "--log", "--no", "-t", "--nnodes=x", "--d", "--help"]
    assert our_parser().parse_args(["--nn", "2", *words]).words == words


@pytest.mark.parametrize("action", THEIRS, ids=lambda action: action.dest)
def test_an_option_changes_the_job_or_is_said_to_have_no_effect_and_its_variable_does_the_same(
    action, spec_of, tmp_path, monkeypatch
):
    monkeypatch.setattr("tempfile.mkdtemp", lambda prefix: tmp_path)
    name = max(action.option_strings, key=len).replace("_", "-")
    page = (ROOT / "docs/launcher.md").read_text()
    assert f"`{name}`" in page
    if action.dest == "print_completion":
        with pytest.raises(ValueError, match="no completion script"):
            run.main(our_parser().parse_args([name, "zsh"]))
        return
    base = {"PET_MASTER_PORT": "9", "PYTHON_EXEC": "python"}
    if action.dest in ("node_rank", "rdzv_backend"):
        base |= {"PET_NNODES": "2", "PET_NODE_RANK": "0"}
    usual, _ = spec_of(**base)
    spec, said = spec_of(*words_for(action, name), **base)
    assert (spec != usual) != bool(re.search(f"{name} .*has no effect: ", said))
    assert spec != usual or f"`{name}`" in page.partition("## Settings with no effect")[2]
    variable = f"PET_{action.dest.upper()}"
    preset, said = spec_of(**base | {variable: VALUES.get(action.dest, "1")})
    assert preset == spec and (spec != usual or variable in said)


def torchruns_source():
    folder = Path(torchrun.__file__).parent
    files = [Path(torchrun.__file__), *folder.glob("elastic/**/*.py"), *folder.glob("launcher/*.py")]
    return "".join(file.read_text() for file in files)


def test_each_rendezvous_key_of_torchrun_changes_the_job_or_is_said_to_have_no_effect(spec_of):
    source = torchruns_source()
    keys = set(re.findall(r'params\.(?:config\.)?get\w*\(\s*"(\w+)"', source))
    keys |= {f"{name}_timeout" for name in re.findall(r'_get_timeout\(params, "(\w+)"', source)}
    assert {"is_host", "last_call_timeout", "keep_alive_interval", "store_type", "cacert"} <= keys
    usual, _ = spec_of("--nnodes=2")
    for key in [*keys, "misspelled"]:
        spec, said = spec_of("--nnodes=2", "--rdzv-conf", f" {key} = 1 ,")
        assert (spec != usual) != said.startswith(f"shoal: {key} in --rdzv-conf has no effect: "), key
    assert "hunter2" not in spec_of("--rdzv-conf=password=hunter2")[1]
    assert spec_of("--rdzv-conf=store_type=tcp")[1] == ""
    assert "timeout in --rdzv-conf has no effect" in spec_of("--rdzv-conf=join_timeout=1,timeout=2")[1]


def test_each_variable_of_torchrun_changes_the_job_or_is_said_to_have_no_effect(spec_of):
    names = set(re.findall(r"\bTORCH_?ELASTIC_[A-Z_]+", torchruns_source())) | {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE"}
    assert "TORCHELASTIC_ENABLE_FILE_TIMER" in names
    for_ranks = ("RESTART_COUNT", "MAX_RESTARTS", "RUN_ID", "USE_AGENT_STORE", "SIGNALS_TO_HANDLE")
    usual, _ = spec_of()
    for name in {*names, "PET_MISSPELLED"} - {f"TORCHELASTIC_{each}" for each in for_ranks}:
        spec, said = spec_of(**{name: "1"})
        assert (spec != usual) != said.startswith(f"shoal: {name} has no effect: "), name


def test_the_shutdown_timeout_comes_from_the_first_of_three_places(spec_of):
    oldest = {"TORCH_ELASTIC_SHUTDOWN_TIMEOUT": "5"}
    assert spec_of(**oldest)[0].shutdown_timeout_s == 5
    assert spec_of(**oldest, PET_SHUTDOWN_TIMEOUT="6")[0].shutdown_timeout_s == 6
    assert spec_of("--shutdown-timeout=0", **oldest, PET_SHUTDOWN_TIMEOUT="bad")[0].shutdown_timeout_s == 0


@pytest.mark.parametrize(
    ("words", "unused"),
    [
        ("--standalone --master-port 0 --rdzv-endpoint a:1", "--rdzv-endpoint --master-port"),
        ("--rdzv-backend etcd --rdzv-endpoint etcd:2379", "--rdzv-backend --rdzv-endpoint"),
        ("--rdzv-endpoint a:1 --master-addr a --master-port 2", "--master-port"),
        ("--nnodes 2 --rdzv-backend c10d --node-rank 1", "--node-rank"),
        ("--rdzv-conf is_host=0", "is_host"),
        ("--nnodes 2 --local-addr 192.0.2.1", "--local-addr"),
        ("--run-path --no-python", "--no-python"),
        ("--log-dir /dev/null -r 3", "--redirects"),
        ("--standalone --rdzv-backend c10d --node-rank 0 -r 0 -t 0 --start-method spawn --logs-specs default", ""),
    ],
)
def test_an_option_that_another_overrides_is_named(spec_of, words, unused):
    assert [line.split()[1] for line in spec_of(*words.split())[1].splitlines()] == unused.split()


@pytest.mark.parametrize(
    ("setting", "words", "complaint"),
    [
        ("PET_RDZV_BACKEND=etcd-v2", "--nnodes 2", "--rdzv-backend (PET_RDZV_BACKEND) is 'etcd-v2', but"),
        ("PET_NUMA_BINDING=nodes", "", "in PET_NUMA_BINDING, 'nodes' is not one of node, socket"),
        ("PET_MAX_RESTARTS=many", "", "in PET_MAX_RESTARTS, 'many' is not a whole number"),
        ("TORCH_ELASTIC_SHUTDOWN_TIMEOUT=1m", "", "TORCH_ELASTIC_SHUTDOWN_TIMEOUT: '1m' is not a number of seconds"),
        ("PET_RDZV_CONF=is_host=maybe", "", "is_host in --rdzv-conf (PET_RDZV_CONF) is 'maybe'"),
        ("PET_RDZV_CONF=is_host=1", "--nnodes 2 --node-rank 1", "is 1, but --node-rank is 1"),
        ("PET_RDZV_CONF=join_timeout", "", "join_timeout in --rdzv-conf (PET_RDZV_CONF): '' is not a number"),
        ("CUDA_VISIBLE_DEVICES=3", "-n 2 --virtual-local-rank", "but CUDA_VISIBLE_DEVICES is '3'"),
        ("PET_TEE=4", "", "in PET_TEE, '4' is not a whole number from 0 to 3"),
        ("PET_SIGNALS_TO_HANDLE=SIGKILL", "", "SIGKILL is not a signal that can stop a job"),
    ],
)
def test_a_setting_that_cannot_be_met_is_refused_by_name(spec_of, capsys, setting, words, complaint):
    with pytest.raises((ValueError, SystemExit)) as caught:
        spec_of(*words.split(), **dict([setting.split("=", 1)]))
    assert complaint in f"{caught.value}{capsys.readouterr().err}"


STREAMS = st.sampled_from("0123") | st.dictionaries(st.integers(0, 2), st.integers(0, 3), min_size=1).map(
    lambda by_rank: ",".join(f"{rank}:{streams}" for rank, streams in by_rank.items())
)


@settings(max_examples=40)
@given(redirects=STREAMS, tee=STREAMS, ranks=st.sets(st.integers(0, 2)))
def test_the_streams_that_are_shown_are_those_that_torchrun_shows(tmp_path_factory, redirects, tee, ranks):
    folder = str(tmp_path_factory.mktemp("logs"))
    words = ["-n3", "-r", redirects, "-t", tee, "--local-ranks-filter", ",".join(map(str, ranks)), "--log-dir", folder]
    ours = run.to_spec(our_parser().parse_args([*words, os.devnull])).output.shown
    theirs = DefaultLogsSpecs(folder, Std.from_str(redirects), Std.from_str(tee), ranks)
    files = theirs.reify({rank: {} for rank in range(3)})
    by_stream = {1: (files.stdouts, files.tee_stdouts), 2: (files.stderrs, files.tee_stderrs)}
    assert ours == [{n for n, (to, teed) in by_stream.items() if not to[rank] or rank in teed} for rank in range(3)]
