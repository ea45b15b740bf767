"""Totals, the page, the metrics and the record, for jobs on gloo."""

import functools
import json
import re
import subprocess

import torch
import torch.distributed as dist
from playwright.sync_api import expect
from prometheus_client.parser import text_string_to_metric_families

from tests.faults.trials import line_of, marked
from tests.support.programs import SHOAL
from tests.support.ranks import wait_until
from tests.web import jobs

WATCHED = {"backend": "gloo", "SHOAL_WATCH": "warn", "GLOO_SOCKET_IFNAME": "lo"}


def test_a_slow_job_has_its_straggler_calls_bytes_and_waits_but_no_transfer(host, page, photograph):
    host.job(3, functools.partial(jobs.train, slow=2), **WATCHED)
    page.goto(address := host.serve())
    expect(page.locator("h1")).to_contain_text("The job is slowed by rank 2")
    expect(page.locator("#lines tr").first).to_have_text(
        re.compile(f"{line_of(jobs.train, 'all_reduce')}all_r.*MiB-.*s$")
    )
    photograph("watched-slow")

    (job,) = json.load(host.start(*SHOAL, "status", "--json", stdout=subprocess.PIPE).stdout)["jobs"]
    line = job["ranks"][0]["totals"]["lines"][0]
    assert (line.keys(), line["bytes"]) == ({"line", "call", "calls", "bytes", "waiting_s"}, line["calls"] << 20)
    families = text_string_to_metric_families(host.request(address.replace("/?", "/metrics?"))[1])
    samples = {family.name: family.samples for family in families}
    assert [len(samples[f"shoal_rank_{name}"]) for name in ("calls", "waiting_seconds", "transfer_seconds")] == [
        3,
        3,
        0,
    ]
    assert samples["shoal_straggler_rank"][0].value == 2


def test_a_deadlock_shows_while_it_lasts_and_in_the_record(host, page, photograph):
    host.job(3, jobs.deadlock, **WATCHED)
    page.goto(host.serve())
    expect(page.locator("h1")).to_contain_text("The job is deadlocked: ranks 0-1 wait for each other")
    photograph("watched-deadlocked")
    page.click(".cell >> text=2")
    expect(page.locator("dialog h3").first).to_have_text("ranks 1-2 · MainThread")
    assert status_of_record(host).startswith("Deadlock: ")


def test_a_mismatch_that_gloo_lets_pass_is_the_first_thing_shown(host, page):
    def work(rank):
        dist.all_reduce(torch.ones(4, dtype=torch.int32 if rank == 2 else torch.float32))
        marked("never")

    host.job(3, work, **WATCHED)
    page.goto(host.serve())
    expect(page.locator("h1")).to_contain_text(
        'The job has failed: the ranks of group "world" disagree at collective 1'
    )
    expect(page.locator(".cell.blamed")).to_have_text("2")
    assert status_of_record(host).startswith("Mismatch: ")


def status_of_record(host):
    (path,) = wait_until(lambda: [p for p in host.folder.glob("shoal-trace-*.json") if p.read_text().count("\n") == 5])
    return subprocess.check_output([*SHOAL, "status", path], text=True)
