"""Who is in the job, the links between them, and whether they live. Start reading at node.py."""
