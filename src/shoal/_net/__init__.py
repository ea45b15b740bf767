"""What the mesh, the store and the launcher all need of the network. Nothing here imports torch.

`addresses` and `names` say where a host is, `dialing` connects to it, and `handshake` proves the job's secret.
`sockets` has operations on one socket, and `records` is the format of control messages.
"""
