"""`shoal run --summary`."""

import re

from tests.support.docs import examples
from tests.support.hosts import network

TRAIN = """
import torch, torch.distributed as dist
dist.init_process_group(os.environ.get("BACKEND", "shoal"))
for step in range(10):
    time.sleep(0.15 * (rank == 1))
    dist.all_reduce(torch.ones(256))
"""


def test_the_summary_covers_all_hosts_and_names_the_straggler_and_its_cost(launchers):
    with network(2) as hosts:
        flags = f"--summary --nnodes 2 --master-addr {hosts.addresses[0]} --node-rank"
        script = launchers.script(TRAIN + "dist.destroy_process_group()")
        started = [launchers.shoal("run", *flags.split(), host, script, under=hosts.command(host)) for host in (0, 1)]
        first, second = (each.succeeded().err.partition("shoal: summary")[2] for each in started)
    assert first == second
    assert first.startswith(" of 2 ranks\n")
    assert re.search(r"spent (under )?[\d.]+% communicating and \d\d% waiting", first)
    assert re.search(r"^  script.py:12 +all_reduce +2 +10 +10 KiB ", first, re.M)
    assert re.search(r"waited for rank 1: it came last to (9|10) of 10 recent", first)
    assert 1 < float(re.search(r"Over the whole run they waited ([\d.]+) s longer", first)[1]) < 3


def test_the_manuals_example_prints_what_the_page_shows_but_for_the_figures(launchers):
    (launchers.folder / "train.py").write_text(examples("docs/status.md")[0])
    (shown,) = [text for text in examples("docs/status.md", "console") if "--summary" in text]
    command, _, expected = shown.partition("\n")

    def words(text):
        return re.sub(r"(?<!rank )(?<!:)\b(under )?\d[\d.]*( [mu]?s\b)?", "N", text).split()

    assert words(launchers.shoal(*command.split()[2:]).succeeded().err) == words(expected)


def test_a_job_on_gloo_has_a_summary_with_its_waits_and_no_transfer(launchers):
    job = launchers.run("-n 2 --summary", TRAIN, env={"BACKEND": "gloo", "SHOAL_WATCH": "warn"}).succeeded()
    row = re.search(r"^  script0.py:12 +all_reduce +2 +10 +10 KiB +- +([\d.]+) (m?s)$", job.err, re.M)
    assert row and float(row[1]) * {"s": 1, "ms": 1e-3}[row[2]] > 0.5, job.err  # one of two ranks waits 1.5 s
    assert re.search(r"waited for rank 1: it came last to (9|10) of 10 recent", job.err)
    assert "missing" not in job.err


def test_a_killed_rank_leaves_its_totals_so_far_and_the_failure_stays_last(launchers):
    job = launchers.run("-n 2 --summary", TRAIN + "os.kill(os.getpid(), 9) if rank else dist.barrier()")
    assert job.code == 137
    summary, _, failure = job.err.partition("shoal: summary of 2 ranks\n")[2].partition("shoal: ")
    assert "The last seconds of rank 1 are missing." in summary
    assert "was killed by SIGKILL" in failure


def test_a_job_without_groups_says_why_it_has_no_summary_and_only_on_request(launchers):
    assert "no rank left its totals" in launchers.run("--summary", "").succeeded().err
    assert launchers.run("", "").succeeded().err == ""
    refused = launchers.run("--summary --drop-in", "")
    assert (refused.code, "--summary needs -n" in refused.err) == (1, True)
