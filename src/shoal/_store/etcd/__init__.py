"""etcd://, a store that outlives any one host.

It speaks etcd's v3 API through the JSON gateway that every member serves on its client port.
"""
