"""The processes of a job, the links between them, and whether they are alive. Start reading at node.py.

A *node* is this process in the mesh, and a *peer* is any process that it knows. A *connection* is a socket that
carries one request. A *link* is a socket that the engine has taken over, to carry tensors, messages and heartbeats.

Members                                          Reaching them
node.py             this process                 connection.py  dialing, and authentication
peer.py             what it knows of the others  listener.py    accepting
join/               how they find each other     links.py       turning a connection into a link
membership_file.py  the launcher's view of them  control.py     typed messages over the links

Losing them                                      Tools
liveness.py         deaths and goodbyes          loop.py        the mesh's thread
silence.py          missing heartbeats           recent.py      a dict of bounded size
shortage.py         no descriptors or memory
"""
