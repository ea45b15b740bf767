"""The page of `shoal status --web`, in a real browser."""

import functools
import re
import signal

import torch
import torch.distributed as dist
from playwright.sync_api import expect

from shoal._diagnosis import trace
from tests.faults.test_seeing import SAMPLES
from tests.faults.trials import line_of, mark, marked
from tests.web import jobs

COUNT_PIXELS = """(name) => {
  const canvas = document.getElementById("timeline"), probe = document.createElement("canvas").getContext("2d");
  probe.fillStyle = getComputedStyle(canvas).getPropertyValue(name);
  probe.fillRect(0, 0, 1, 1);
  const words = (image) => new Uint32Array(image.data.buffer), [wanted] = words(probe.getImageData(0, 0, 1, 1));
  const pixels = words(canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height));
  return pixels.filter((pixel) => pixel === wanted).length;
}"""


def test_a_healthy_job_then_a_frozen_rank_then_the_end(host, page, photograph):
    page.goto(host.serve())
    expect(page.locator("h1")).to_contain_text("No job of yours")
    job = host.job(4, jobs.train)
    expect(page.locator("#lines tr")).to_have_count(2)
    expect(page.locator("#lines tr").first).to_contain_text(re.compile(r"\d\d\d MiB|\d\d(\.\d)? MiB"))
    expect(page.locator("h1")).to_have_text("The job is healthy: none of its 4 ranks is stuck or holds the others up.")
    assert page.inner_text("body").startswith("The job is")
    expect(page.locator(".cell")).to_have_text(["0", "1", "2", "3"])
    assert page.evaluate(COUNT_PIXELS, "--transfer") > 0
    photograph("healthy")

    job.signal(0, signal.SIGSTOP)
    expect(page.locator("h1")).to_have_text("The job is stuck: rank 0 is frozen.")
    expect(page.locator(".cell.frozen.blamed")).to_have_text("0")
    expect(page.locator(".wait").first).to_contain_text(re.compile("rank 0frozen$"))
    photograph("frozen")
    page.click(".cell.frozen")
    expect(page.locator("dialog")).to_contain_text("No stack: it does not answer.")
    page.keyboard.press("Escape")

    for rank in (1, 2, 3, 0):
        job.signal(rank, signal.SIGSTOP)
    for rank in range(4):
        job.signal(rank)
    expect(page.locator("h1")).to_contain_text("The job has ended")
    host.server.kill()
    expect(page.locator("h1")).to_contain_text("out of date")


def test_a_slow_job_names_its_straggler_and_the_line(host, page, photograph):
    host.job(4, functools.partial(jobs.train, slow=2))
    page.goto(host.serve())
    expect(page.locator("h1")).to_contain_text(re.compile(r"The job is slowed by rank 2: it came last to \d\d"))
    expect(page.locator(".cell.blamed")).to_have_text("2")
    expect(page.locator("#lines td").first).to_contain_text(line_of(jobs.train, "all_reduce"))
    assert page.evaluate(COUNT_PIXELS, "--waiting") > page.evaluate(COUNT_PIXELS, "--transfer")
    photograph("slow")
    page.emulate_media(color_scheme="dark")
    page.set_viewport_size({"width": 420, "height": 800})
    photograph("slow-dark-narrow")
    assert page.evaluate("document.documentElement.scrollWidth") <= 420


def test_a_deadlock_shows_its_cycle_and_merged_stacks(host, page, photograph):
    host.job(4, jobs.deadlock, SHOAL_DEADLOCK="warn")
    page.goto(host.serve())
    expect(page.locator("h1")).to_contain_text("The job is deadlocked: ranks 0-1 wait for each other at")
    first, second = line_of(jobs.deadlock, "dist.barrier"), line_of(jobs.deadlock, "dist.broadcast")
    expect(page.locator(".wait")).to_have_text(
        [
            re.compile(f"^rank 0.*{first}barrier.*rank 1waiting$"),
            re.compile(f"^ranks 1-3.*{second}broad.*rank 0waiting$"),
        ]
    )
    assert page.evaluate(COUNT_PIXELS, "--pending") > 10_000
    photograph("deadlocked")
    page.hover("#timeline", position={"x": 1000, "y": 8})
    expect(page.locator("#tip")).to_contain_text(re.compile(f"barrier\n.*{first}\npending"))
    page.click(".cell >> text=2")
    expect(page.locator("dialog h3")).to_have_text(["ranks 1-3 · MainThread"])
    expect(page.locator("dialog pre strong").last).to_contain_text("in deadlock")
    page.keyboard.press("Escape")
    page.click("#all-stacks")
    expect(page.locator("dialog h3")).to_have_text(["rank 0 · MainThread", "ranks 1-3 · MainThread"])
    photograph("stacks")


def test_names_stay_text_and_a_job_that_fails_is_replaced_by_its_record(host, page, photograph):
    def work(rank):
        jobs.call_from_an_odd_file(rank)
        marked("seen")
        if rank == 1:
            raise ValueError(jobs.MARKUP)
        dist.all_reduce(torch.ones(1))

    host.job(2, work)
    page.goto(host.serve())
    expect(page.locator("#lines td").first).to_contain_text("<img src=x onerror=")
    page.click(".cell >> text=1")
    expect(page.locator("dialog")).to_contain_text('of group "<img src=x')
    expect(page.locator("dialog pre")).to_have_count(1)
    assert page.locator("img").count() == 0
    page.keyboard.press("Escape")
    mark("seen", host.folder)
    expect(page.locator("h1")).to_contain_text("The job has failed: rank 1 raised ValueError: <img")
    expect(page.locator("#about")).to_contain_text("ended")
    expect(page.locator("#error")).to_contain_text(line_of(work, "raise"))
    assert (page.locator("img").count(), page.title()) == (0, "failed · shoal")
    photograph("failed")


def test_a_trace_of_the_first_release_opens(host, page, photograph):
    page.goto(host.serve(SAMPLES / "trace-version-1.json"))
    expect(page.locator(".cell.waiting")).to_have_text("0")
    expect(page.locator("#lines tr")).to_have_text(["train.py:11all_reduce11---", "train.py:20rpc step11---"])
    assert page.evaluate(COUNT_PIXELS, "--pending") > 0
    photograph("first-release")


def test_1024_ranks_fit_on_one_screen_and_the_culprit_stands_out(host, page, photograph):
    job = jobs.simulated(1024, absent=777, late=300)
    (path := host.folder / "large.json").write_bytes(trace.render(job.reports.values(), trace.notes_on(job)))
    page.goto(host.serve(path))
    expect(page.locator("h1")).to_have_text("The job is stuck: rank 777 is frozen or cut off.")
    assert (page.locator(".cell").count(), page.locator(".host").count()) == (1024, 128)
    expect(page.locator(".cell.blamed")).to_have_attribute("aria-label", "rank 777: silent")
    expect(page.locator(".cell").last).to_be_in_viewport()
    expect(page.locator(".wait")).to_have_text([re.compile("^ranks 0-776, 778-1023.*rank 777silent$")])
    expect(page.locator("#timeline-note")).to_contain_text("16 of 1,023 ranks")
    photograph("large")
