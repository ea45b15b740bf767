"""`shoal run`: starts the ranks of a job on this host and watches them. Nothing here imports torch.

A *launcher* is one `shoal run`, and each host of a job has one. An *attempt* is one start of all the ranks;
`--max-restarts` allows more than one. The launcher of host 0 also runs the *hub*, where the launchers meet.

    job.py         the attempts, one after another        spec.py        what the command line asks for
    attempt.py     when to stop the ranks, and how        guard.py       no process outlives the launcher
    failures.py    which failure came first               environment.py a rank's variables
    rank.py        one rank's process                     rank_main.py   what runs in a rank around its script

    hub.py         the job's port                         roster.py      who has joined there
    meeting.py     a launcher's side of the hub           notice.py      says whom it waits for
    channel.py     messages between launchers             network.py     listening and connecting
    link_check.py  `shoal doctor` between two hosts

    relay.py       reads a rank's stream                  pane.py        its bytes, as lines and bars
    console.py     the launcher's output                  writer.py      the thread that writes it
    prompts.py     lends the terminal to one rank

    elastic.py     an attempt under --min-ranks           census.py      who lives, over all hosts
    spare.py       forks a replacement, by way of         spare_main.py, which has imported torch
"""
