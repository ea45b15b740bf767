"""Who is in the job, the links between them, and whether they live. Start reading at node.py.

A *node* is this process in the mesh, and a *peer* is another. A *connection* is a socket that carries JSON for
a while. A *link* is one that the engine has taken over for good, to carry tensors, messages and heartbeats.

Members                                      Reaching them
node.py      this process                    connection.py  dialing, and the trust check
peer.py      another process                 listener.py    accepting
join/        how they find each other        links.py       making a link of a connection
membership_file.py  the launcher's view of them

Losing them                                  Tools
liveness.py  who has gone, and the news      loop.py        the mesh's thread
silence.py   when heartbeats stop            shared.py      one object for each process
exits.py     this process's own end          recent.py      a dict that forgets
"""
