"""Turns a dead, stuck or disagreeing rank into an error that names it. Start reading at monitor.py.

Deciding                                       Putting it into words
monitor.py   when a channel has failed         losses.py    PeerLost
channel.py   a group, as diagnosis sees it     mismatch.py  Mismatch
watchdog.py  what to do about a stalled op     stalls.py    Deadlock and Timeout
waits.py     who waits for whom

Gathering facts                                For the command line
reports.py   a rank's report on itself         jobs.py      finds running jobs
stacks.py    its threads' stacks               overview.py  `shoal status`
survey.py    the reports of the others         trace.py     `shoal trace`
"""
