"""`shoal run`: starts the ranks of a job on this host and watches them. Nothing here imports torch.

A *launcher* is one `shoal run`, and each host of a job has one. An *attempt* is one start of all the ranks;
`--max-restarts` allows more than one. The launcher of host 0 also runs the *hub*, where the launchers meet.

    job.py         the attempts, one after another        guard.py     no process outlives the launcher
    attempt.py     when to stop the ranks, and how        rank.py      one rank's process
    failures.py    which failure came first               rank_main.py what runs in a rank around its script
    hub.py         the job's port, and who has joined     meeting.py   a launcher's side of the hub
    console.py     the launcher's output                  pane.py      a rank's bytes, as lines and bars
    elastic.py     an attempt under --min-ranks           census.py    who lives, over all hosts
    spare.py       forks a replacement, by way of         spare_main.py, which has imported torch
"""
