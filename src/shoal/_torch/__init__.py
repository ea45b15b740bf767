"""The private torch names that shoal imports or calls, with a file for each part of shoal that needs some.

docs/architecture.md lists what is patched, and the few other files that rest on torch's undocumented behaviour.
"""
