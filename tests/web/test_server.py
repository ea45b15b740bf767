"""Who may ask the server for what, and its metrics as a real Prometheus reads them."""

import contextlib
import functools
import json
import signal
import subprocess
import time
from types import SimpleNamespace
from urllib.parse import urlencode, urlsplit

import torch
import torch.distributed as dist

from shoal._diagnosis import overview
from shoal._web import metrics
from tests.faults.test_seeing import SAMPLES
from tests.faults.trials import line_of, marked
from tests.support.docs import examples
from tests.support.programs import SHOAL, program
from tests.support.ranks import wait_until
from tests.web import jobs


def test_the_server_is_on_loopback_read_only_and_closed_without_its_token(host):
    address = host.serve(SAMPLES / "trace-with-notes.json")
    root, _, token = address.partition("/?token=")
    sockets = subprocess.check_output(
        host.network.command(0, "ss", "--listening", "--tcp", "--numeric", "-H"), text=True
    )
    assert [line.split()[3] for line in sockets.splitlines()] == [f"127.0.0.1:{urlsplit(root).port}"]
    for path in ("/", "/jobs", "/stacks", "/metrics", "/absent", "/../page.js"):
        for query in ("", "?token=", f"?token={token[:-1]}", "?token=%C3%A9"):
            status, body = host.request(root + path + query)
            assert (status, "train.py" in body) == (403, False)
        status = 404 if path in ("/absent", "/../page.js") else 200
        assert host.request(f"{root}{path}?token={token}")[0] == status
        assert host.request(root + path, Authorization=f"Bearer {token}")[0] == status
    assert {host.request(address, method)[0] for method in ("POST", "PUT", "DELETE")} == {501}
    assert not host.serve().endswith(token)


def test_bad_arguments_get_clear_errors(host):
    taken = urlsplit(host.serve()).port
    for words, complaint in [
        ([taken], "Choose another"),
        ([70000], "is not a port"),
        ([0, "0123abcd"], "no job of yours"),
        ([0, "--json"], "does not go with"),
    ]:
        process = host.start(*SHOAL, "status", "--web", *words, stderr=subprocess.PIPE)
        assert complaint in process.stderr.read()
        assert process.wait() != 0


def test_prometheus_scrapes_a_job_with_the_manuals_configuration(host):
    def work(rank):
        jobs.call_from_an_odd_file(rank)
        for _ in range(10):
            time.sleep(0.2 * rank)
            dist.all_reduce(torch.ones(256))
        marked("never")

    job = host.job(2, work)
    address = urlsplit(host.serve())
    (config,) = examples("docs/status.md", "yaml")
    config = config.replace("TOKEN", address.query.removeprefix("token=")).replace("127.0.0.1:8080", address.netloc)
    (host.folder / "prometheus.yml").write_text("global: {scrape_interval: 3s}\n" + config)
    host.start(program("prometheus"), "--web.listen-address=127.0.0.1:9090", "--log.level=warn", cwd=host.folder)

    def query(text):
        with contextlib.suppress(ConnectionError):
            status, body = host.request(f"http://127.0.0.1:9090/api/v1/query?{urlencode({'query': text})}")
            results = json.loads(body)["data"]["result"] if status == 200 else []
            return [(each["metric"], float(each["value"][1])) for each in results]

    ask = functools.partial(wait_until, timeout=90)
    ((labels, _),) = ask(lambda: time.sleep(0.2) or query('shoal_line_calls_total{call="all_reduce"} == 20'))
    assert labels["line"].endswith(line_of(work, "all_reduce"))
    assert query('shoal_line_bytes_total{call="all_reduce"}')[0][1] == 20 * 1024
    ((labels, calls),) = query('shoal_line_calls_total{call="barrier"}')
    assert (labels["line"], calls) == (jobs.MARKUP.replace("\n", "\\n") + "?.py:1", 14)
    assert query('shoal_rank_waiting_seconds_total{rank="0"}')[0][1] > 1
    assert query("shoal_straggler_rank")[0][1] == 1
    assert query("shoal_health == 1")[0][0]["state"] == "slow"

    job.signal(1, signal.SIGSTOP)
    ask(lambda: time.sleep(0.2) or query('shoal_ranks{state="frozen"} == 1'))
    assert query('shoal_line_calls_total{call="all_reduce"}')[0][1] == 20  # a counter that fell would count as reset
    assert query("min_over_time(up[5m])")[0][1] == 1


def test_labels_stay_bounded_while_a_program_makes_new_lines_and_no_call_is_lost():
    job = jobs.simulated(4, absent=3, late=1, lines=80)
    collector = metrics.JobCollector(SimpleNamespace(looks=lambda: [overview.look_at(job)]))
    for turn in range(1, 4):
        for report in job.reports.values():
            for line in report.totals.lines:
                line.line = "x" * 500 + line.line
        (family,) = [family for family in collector.collect() if family.name == "shoal_line_calls"]
        assert sum(sample.value for sample in family.samples) == turn * 3 * 80 * 32
        for report in job.reports.values():
            for line in report.totals.lines:
                line.line += "0"
    assert len(family.samples) == metrics.MAX_LINES + 1
    assert max(len(sample.labels["line"]) for sample in family.samples) == 200
