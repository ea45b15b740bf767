from tests.support.docs import examples
from tests.support.ranks import free_port, run_ranks


def test_the_examples_of_the_manual_run_as_one_script():
    script = "\n".join(examples("docs/collectives.md"))
    assert "init_process_group" in script
    job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": "3"}
    run_ranks(3, lambda rank: exec(script, {}), env=lambda rank: {**job, "RANK": str(rank)})
