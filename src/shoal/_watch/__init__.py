"""Diagnosis for groups whose data stays with gloo or NCCL. Start reading at log.py, then watcher.py.

What this rank knows                                    With the other ranks
methods.py   hooks on the calls that Python makes       meeting.py     joins the mesh in the background
recorder.py  torch's flight recorder, for the rest      comparison.py  finds the first call that differs
threads.py   which threads stand still                  verdicts.py    says what went wrong, once, and may stop the job
log.py       the op log made from those three           leaving.py     what a rank says as it leaves or fails
totals.py    calls and bytes for each line

groups.py    one of torch's groups, while it is watched
watcher.py   follows those groups, and drives the rest
"""
