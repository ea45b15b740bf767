"""What happens when this process exits or forks. No other part of shoal registers a hook with Python.

exits.py   the order of clean-ups at exit, and the exception that is ending the process
forks.py   what a forked child closes and forgets
shared.py  an object that the parts of one process share, and that a child does not inherit
"""
