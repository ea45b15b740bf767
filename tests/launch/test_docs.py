"""The examples and the tables of docs/launcher.md."""

import json
import re

from tests.support.docs import examples
from tests.support.programs import ROOT
from tests.support.ranks import free_port

PAGE = "docs/launcher.md"


def test_the_first_example_prints_what_the_page_shows(launchers):
    (launchers.folder / "train.py").write_text(examples(PAGE)[0])
    job = launchers.shoal(*examples(PAGE, "sh")[0].split()[1:]).succeeded()
    assert sorted(job.out.splitlines()) == examples(PAGE, "text")[0].splitlines()


def test_the_command_for_several_hosts_makes_one_job(launchers):
    launchers.script("print([int(os.environ['WORLD_SIZE'])])", "train.py")
    export, command = examples(PAGE, "sh")[1].replace("node0:29400", f"localhost:{free_port()}").splitlines()
    secret = dict([export.removeprefix("export ").split("=")])
    hosts = [launchers.shoal(*command.split()[1:], env=secret) for _ in range(2)]
    assert hosts[0].succeeded().values() | hosts[1].succeeded().values() == {rank: [8] for rank in range(8)}


def test_the_page_lists_every_option_and_every_variable(launchers):
    page = (ROOT / PAGE).read_text()
    options = set(re.findall(r"--[a-z-]+", launchers.shoal("run", "--help").succeeded().out)) - {"--help"}
    assert options <= set(re.findall(r"`(--[a-z-]+)`", page))
    job = launchers.run("", "print(json.dumps(list(os.environ)))", under=["env", "-i", "LC_ALL=C.UTF-8"])
    variables = set(json.loads(job.succeeded().out[4:])) - {"LC_ALL"}
    assert variables <= set(re.findall(r"`(\w+)`", page.partition("## Variables")[2]))
