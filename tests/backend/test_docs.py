from tests.support.docs import examples
from tests.support.ranks import launched, run_ranks


def test_the_examples_of_the_manual_run_as_one_script():
    script = "\n".join(examples("docs/collectives.md"))
    assert "init_process_group" in script
    run_ranks(3, lambda rank: exec(script, {}), env=launched(3))
