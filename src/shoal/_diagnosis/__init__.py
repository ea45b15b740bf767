"""Turns a dead, stuck or disagreeing rank into an error that names it. Start reading at oplog.py, then monitor.py.

What is known                                    Deciding
oplog.py     all that is read of a group         monitor.py   fails a group when a member dies or disagrees
groups.py    the groups, and who has left them   watchdog.py  examines stalled ops
reports.py   a rank's report on itself           waits.py     who waits for whom
reporter.py  writes that report                  notices.py   tells the other ranks
stacks.py    the threads' stacks
survey.py    fetches the others' reports

Wording                                          For the command line
losses.py    PeerLost                            jobs.py      finds running jobs
mismatch.py  Mismatch                            overview.py  `shoal status`
stalls.py    Deadlock and Timeout                trace.py     `shoal trace`
parting.py   where the ranks' lines first differed

Where the time goes                              Afterwards
totals.py    calls, bytes and time by line       record.py          reads a trace back
timeline.py  a rank's recent calls               summary.py         `shoal run --summary`
straggler.py whom the others keep waiting for    summary_writer.py  a rank's part in it
costs.py     words the totals
health.py    judges the job in one sentence
"""
