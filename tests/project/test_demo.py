import re

import pytest
import torch.distributed as dist

import shoal
from shoal._bench import generation, gpt
from tests.support.programs import run_shoal
from tests.support.ranks import run_ranks


def losses(done):
    assert done.returncode == 0, done.stderr
    return {int(step): float(loss) for step, loss in re.findall(r"(\d+)/\d+ +([\d.]+) ", done.stdout)}


def test_the_demo_learns_agrees_with_gloo_and_resumes_where_it_stopped(tmp_path):
    whole = run_shoal("demo", "--steps", 6)
    assert losses(whole)[6] < losses(whole)[1] - 0.5
    assert "The losses agree" in whole.stdout
    assert re.search(r"(?s)under DDP.*under FSDP2.*tensor parallelism\nBoth give the text of one process", whole.stdout)
    assert len(re.findall(r"whole \w+ .* ms.* ms.*\nin communication .* ms.* ms", whole.stdout)) == 3

    assert 3 in losses(run_shoal("demo", "--steps", 3, "--checkpoints", tmp_path))
    resumed = losses(run_shoal("demo", "--steps", 6, "--checkpoints", tmp_path))
    assert (min(resumed), resumed[6]) == (4, losses(whole)[6])


def test_the_split_model_generates_the_tokens_of_the_whole_one_and_another_token_is_an_error():
    def main(rank):
        workload = generation.with_gpt(gpt.new_model(width=32), b"shoal")
        *expected, last = workload.expected
        assert len(set(expected)) > 10  # untrained, it does not yet repeat one word
        step = workload._replace(expected=[*expected, last + 1])(dist.group.WORLD)
        assert [step(number) for number in range(len(expected))] == expected
        with pytest.raises(shoal.Error, match="but one process generates"):
            step(len(expected))

    run_ranks(2, main)
