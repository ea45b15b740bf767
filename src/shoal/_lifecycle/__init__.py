"""What happens when this process exits, forks or gets a signal. No other part of shoal registers a hook with Python.

exits.py            the order of clean-ups at exit, and the exception that is ending the process
child_exception.py  how a child of multiprocessing learns that exception
status.py           failures that keep the process from exiting with 0
forks.py            what a forked child closes and forgets
shared.py           an object that the parts of one process share, and that a child does not inherit
signals.py          holding signal handlers back until a call has finished
"""
