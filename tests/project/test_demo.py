import dataclasses
import re

import pytest
import torch.distributed as dist

import shoal
from shoal._bench import generation, gpt
from shoal._bench.ranks import prepare_process
from tests.support.programs import run_shoal
from tests.support.ranks import run_ranks


def losses(done):
    assert done.returncode == 0, done.stderr
    return {int(step): float(loss) for step, loss in re.findall(r"(\d+)/\d+ +([\d.]+) ", done.stdout)}


def test_the_demo_learns_agrees_with_gloo_and_resumes_where_it_stopped(tmp_path):
    whole = run_shoal("demo", "--steps", 4)
    assert losses(whole)[4] < losses(whole)[1] - 0.5
    assert "The losses agree" in whole.stdout
    assert re.search(r"(?s)under DDP.*under FSDP2.*tensor parallelism\nBoth give the text of one process", whole.stdout)
    assert len(re.findall(r"whole \w+ .* ms.* ms.*\nin communication .* ms.* ms", whole.stdout)) == 3

    assert 2 in losses(run_shoal("demo", "--steps", 2, "--checkpoints", tmp_path))
    resumed = losses(run_shoal("demo", "--steps", 4, "--checkpoints", tmp_path))
    assert (min(resumed), resumed[4]) == (3, losses(whole)[4])


def test_the_split_model_generates_the_tokens_of_the_whole_one_and_another_token_is_an_error():
    def main(rank):
        prepare_process()
        workload = generation.with_gpt(gpt.new_model(width=32), b"shoal", 20)
        *expected, last = workload.expected
        assert len(set(expected)) > 5  # untrained, it does not yet repeat one word
        step = dataclasses.replace(workload, expected=[*expected, last + 1])(dist.group.WORLD)
        assert [step(number) for number in range(len(expected))] == expected
        with pytest.raises(shoal.Error, match="but one process generates"):
            step(len(expected))

    run_ranks(2, main, backend="shoal")
