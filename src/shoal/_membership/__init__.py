"""Which processes make up the default group, and how they agree on the next one after a fault. There is no torch here.

It runs from `init_process_group` on, because a rank must answer its peers before it has called `regroup` itself.

agreement.py  the protocol, with no I/O           replacement.py  a new process that asks to be admitted
protocol.py   runs it over the mesh               stores.py       the store of a new world
fencing.py    excludes a peer on this host        errors.py       the wording of errors
"""
