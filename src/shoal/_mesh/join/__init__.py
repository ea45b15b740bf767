"""How processes find each other through a store.

In a job of fixed size (fixed_size.py), rank 0 puts an invitation in the store, and the other ranks dial it with their
addresses. So the store sees a few calls for each rank, and an invitation from an earlier job is harmless: its rank 0
does not answer. Where workers come and go (open_ended.py) there is no rank 0, and each leaves its address in the store.
"""
