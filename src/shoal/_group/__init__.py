"""A process group's life and its calls, with no torch: buffers are addresses here. Start reading at group.py.

group.py    starts ops, waits for them, and ends    create.py   makes a group, by a join or from its parent
oplog.py    shows its ops to diagnosis              world.py    makes the default group, which can regroup
runtime.py  what all groups of a process share
"""
