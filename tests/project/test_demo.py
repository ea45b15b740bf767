import re

from tests.support.programs import run_shoal


def losses(done):
    assert done.returncode == 0, done.stderr
    return {int(step): float(loss) for step, loss in re.findall(r"(\d+)/\d+ +([\d.]+) ", done.stdout)}


def test_the_demo_learns_agrees_with_gloo_and_resumes_where_it_stopped(tmp_path):
    whole = run_shoal("demo", "--steps", 6)
    assert losses(whole)[6] < losses(whole)[1] - 0.5
    assert "The losses agree" in whole.stdout
    assert re.search(r"whole step .* ms.* ms.*\nin communication .* ms.* ms", whole.stdout)

    assert 3 in losses(run_shoal("demo", "--steps", 3, "--checkpoints", tmp_path))
    resumed = losses(run_shoal("demo", "--steps", 6, "--checkpoints", tmp_path))
    assert (min(resumed), resumed[6]) == (4, losses(whole)[6])
