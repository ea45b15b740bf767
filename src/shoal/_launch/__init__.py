"""`shoal run`: starts the ranks of a job on this host and watches them. Nothing here imports torch.

A *launcher* is one `shoal run`, like torchrun's agent; each host has one. An *attempt* is one start of all the ranks;
`--max-restarts` allows more. Host 0's launcher also runs the *hub*, the server at which the launchers rendezvous.

    job.py          the attempts, one after another     spec.py         the parsed command line
    attempt.py      when to stop the ranks, and how     guard.py        no process outlives the launcher
    failures.py     which failure came first            environment.py  a rank's variables
    rank.py         one rank's process                  rank_main.py    runs in the rank, around its script
    options.py      the command line's parser           without_effect.py  torchrun's settings that do nothing here
    binding.py      each rank's CPUs                    devices.py      asks torch about the GPUs

    hub.py          the server on the job's port        hub_state.py    who has joined, failed or finished
    hub_client.py   a launcher's side of the hub        agent_store.py  the TCPStore server for env://
    messages.py     what launchers say                  control.py      the connection that carries it
    notice.py       "waiting for ..."                   network.py      listening and connecting
    link_check.py   `shoal doctor` between two hosts

    relay.py        reads a rank's stdout or stderr     line_buffer.py  splits it into lines and progress bars
    console.py      the launcher's output               writer.py       the thread that writes it
    prompts.py      gives the terminal to one rank

    elastic.py      an attempt under --min-ranks        job_status.py   which ranks live, on all hosts
    hub_search.py   finds the other launchers again when the hub is lost
    fork_server.py  starts a replacement quickly, from  fork_server_main.py, which has imported torch
"""
