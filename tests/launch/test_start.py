"""What a rank finds when it starts on one host."""

import json
import os
import socket
import subprocess
import sys
import zipapp

import pytest

from shoal._bench import Options
from shoal._bench import launch as launch_bench
from shoal._host import real_cores
from tests.launch.launchers import clean_environment
from tests.support.ranks import free_port

PRINT_VARIABLES = "print(json.dumps(dict(os.environ)))"
DESCRIBE_MAIN = """
    import __main__
    names: dict = {name: str(globals().get(name)) for name in ("__name__", "__file__", "__package__", "__doc__")}
    names["annotated"] = list(__main__.__annotations__)
    print(json.dumps([names, sys.argv, sys.path, __spec__ and __spec__.name, vars(__main__) is globals()]))
"""


def test_ranks_get_the_variables_that_torchrun_gives(launchers):
    flags = ["--nproc_per_node=2", "--max-restarts=3", "--rdzv-id=job", "--role=trainer", "--node_rank=0"]
    flags += ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    script = launchers.script("Path(f'{sys.argv[1]}{rank}').write_text(json.dumps(dict(os.environ)))")
    torchrun = [sys.executable, "-m", "torch.distributed.run", *flags, script, "theirs"]
    subprocess.run(torchrun, cwd=launchers.folder, env=clean_environment(), check=True, capture_output=True)
    launchers.shoal("run", *flags, script, "ours").succeeded()
    for rank in range(2):
        ours, theirs = (json.loads((launchers.folder / f"{who}{rank}").read_text()) for who in ("ours", "theirs"))
        set_by_torchrun = set(theirs) - set(clean_environment())
        assert {"RANK", "LOCAL_RANK", "MASTER_PORT", "TORCHELASTIC_ERROR_FILE"} <= set_by_torchrun
        for name in set_by_torchrun:
            if name in ("TORCHELASTIC_ERROR_FILE", "OMP_NUM_THREADS"):
                assert name in ours
            else:
                assert ours.get(name) == theirs[name], name


@pytest.mark.parametrize("target", ["app/__main__.py", "-m app", "-m app.__main__", "app", "app.pyz"])
def test_a_script_runs_as_python_would_run_it(launchers, target):
    (launchers.folder / "app").mkdir()
    launchers.script(DESCRIBE_MAIN, "app/__main__.py")
    zipapp.create_archive(launchers.folder / "app")
    words = [*target.split(), "-n", "7", "--", "--help", "two words; $HOME", ""]
    plain = subprocess.run([sys.executable, *words], cwd=launchers.folder, capture_output=True, check=True)
    assert launchers.shoal("run", *words).succeeded().values() == {0: json.loads(plain.stdout)}


def test_a_script_can_spawn_processes_that_import_it(launchers):
    job = launchers.run(
        "",
        """
        import multiprocessing
        def double(x):
            return 2 * x
        if __name__ == "__main__":
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                print(json.dumps(pool.map(double, [1, 2])))
        """,
    )
    assert job.succeeded().values() == {0: [2, 4]}
    assert job.err == ""


def test_any_program_runs_with_no_python(launchers):
    job = launchers.shoal("run", "-n", 2, "--no-python", "sh", "-c", "echo $RANK of $WORLD_SIZE").succeeded()
    assert sorted(job.out.splitlines()) == ["[0] 0 of 2", "[1] 1 of 2"]


def test_options_take_defaults_from_torchruns_variables(launchers):
    job = launchers.run("", PRINT_VARIABLES, env={"PET_NPROC_PER_NODE": "3", "PET_MAX_RESTARTS": "2"})
    assert [found["TORCHELASTIC_MAX_RESTARTS"] for found in job.succeeded().values().values()] == ["2"] * 3


def test_a_virtual_local_rank_sees_one_gpu_and_its_arguments_still_name_the_real_one(launchers):
    script = launchers.script("print(json.dumps([*map(os.getenv, ['LOCAL_RANK', 'CUDA_VISIBLE_DEVICES']), *sys.argv]))")
    env = {"PET_VIRTUAL_LOCAL_RANK": "1", "CUDA_VISIBLE_DEVICES": "5, GPU-7"}
    job = launchers.shoal("run", "-n", 2, script, "--gpu=${local_rank}", env=env).succeeded()
    assert job.values() == {0: ["0", "5", script, "--gpu=0"], 1: ["0", "GPU-7", script, "--gpu=1"]}


def test_a_job_that_is_left_to_its_script_names_the_options_that_then_do_nothing(launchers):
    job = launchers.run("--drop-in --max-restarts 2 --numa-binding node", "print(rank)").succeeded()
    assert [line.split()[1] for line in job.err.splitlines()] == ["--max-restarts", "--numa-binding", "drop-in"]
    assert job.out == "-1\n"


def test_the_real_cores_are_shared_among_the_ranks(launchers):
    def threads(flags, **options):
        found = launchers.run(flags, PRINT_VARIABLES, **options).succeeded().values()
        return [int(variables["OMP_NUM_THREADS"]) for variables in found.values()]

    one_cpu = ["taskset", "-c", min(os.sched_getaffinity(0))]
    assert threads("-n 1") == [real_cores()]
    assert threads("-n 2") == [max(1, real_cores() // 2)] * 2
    assert threads("-n cpu", under=one_cpu) == [1]
    assert threads("-n 2", env={"OMP_NUM_THREADS": "5"}) == [5, 5]


def test_jobs_that_start_together_get_ports_and_secrets_of_their_own(launchers):
    source = f"{PRINT_VARIABLES}; wait_for('go')"
    same_endpoint = f"--rdzv-backend c10d --rdzv-endpoint localhost:{free_port()}"
    jobs = [launchers.run(f"-n 2 {flags}", source) for flags in ("", "", "--standalone", same_endpoint, same_endpoint)]
    found = [job.expect("MASTER_PORT", 2).values() for job in jobs]
    (launchers.folder / "go").touch()
    assert [job.code for job in jobs] == [0] * 5
    for name in ("MASTER_PORT", "SHOAL_SECRET", "TORCHELASTIC_RUN_ID"):
        assert all(ranks[0][name] == ranks[1][name] for ranks in found)
        assert len({ranks[0][name] for ranks in found}) == 5


def test_the_users_secret_is_kept(launchers):
    job = launchers.run("", PRINT_VARIABLES, env={"SHOAL_SECRET": "mine"})
    assert job.succeeded().values()[0]["SHOAL_SECRET"] == "mine"


def test_a_port_that_was_asked_for_and_is_taken_is_an_error(launchers):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        job = launchers.run(f"--master-port {port}", "print('started')")
        assert job.code == 1
    error = job.err.removeprefix(f"shoal: waiting for host 0 at 127.0.0.1:{port} (its port is in use)\n")
    assert error == f"shoal run: port {port} is in use. Leave the port out, and shoal finds one.\n"


def test_a_port_that_is_let_go_within_moments_is_used(launchers):
    port = free_port()
    with socket.create_server(("127.0.0.1", port)):
        job = launchers.run(f"--master-port {port}", "print('started')").expect("its port is in use")
    assert job.succeeded().out == "[0] started\n"


def test_the_launcher_does_not_import_torch(launchers):
    job = launchers.run("", "print('libtorch' in Path(f'/proc/{os.getppid()}/maps').read_text())")
    assert job.succeeded().out == "[0] False\n"


def test_a_hundred_ranks_start_under_a_low_limit_on_open_files(launchers):
    low_limit = ["prlimit", "--nofile=64:"]
    job = launchers.shoal("run", "-n", 100, "--no-python", "sh", "-c", "echo $RANK", under=low_limit).succeeded()
    assert sorted(job.out.splitlines()) == sorted(f"{f'[{rank}]':<4} {rank}" for rank in range(100))


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        ("-n 2", "name a script"),
        ("missing.py", "there is no script missing.py"),
        ("--no-python missing", "missing is not a program"),
        ("-n 0 script.py", "-n is '0'. Give a number from 1"),
        ("-n 1000000 script.py", "Give a number from 1 to 4096"),
        ("--nnodes 3:2 script.py", "'2' is not a whole number from 3"),
        ("--nnodes 2 --node-rank 2 script.py", "the last is 1"),
        ("--nnodes 2 --standalone script.py", "--standalone means one host"),
        ("--nnodes 2 --rdzv-endpoint host:0 script.py", "cannot be 0"),
        ("--rdzv-endpoint host:port script.py", "is not HOST or HOST:PORT"),
        ("--master-addr host:1 script.py", "Use --rdzv-endpoint host:1"),
        ("--log-dir script.py script.py", "cannot make a folder in --log-dir script.py"),
        ("--shutdown-timeout nan script.py", "not a number of seconds"),
    ],
)
def test_a_bad_command_line_is_refused_before_any_rank_starts(launchers, words, complaint):
    launchers.script("print('started')")
    job = launchers.shoal("run", *words.split())
    assert job.code in (1, 2)
    assert complaint in job.err
    assert "Traceback" not in job.err
    assert job.out == ""


def test_a_bad_setting_is_refused_once_and_not_by_every_rank(launchers):
    job = launchers.run("-n 4", "print('started')", env={"SHOAL_TRANSPORT": "pigeon"})
    assert (job.code, job.out, job.err.count("SHOAL_TRANSPORT")) == (1, "", 1)


@pytest.mark.long
def test_the_benchmark_measures_shoal_beside_torchrun():
    [row] = launch_bench.run(Options(quick=True))
    assert row.seconds > 0
    assert row.peers["torchrun"] > 0
