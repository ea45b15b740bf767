"""Every use of a private torch name, with a file for each part of shoal that needs one.

A new torch release can break shoal only here.
"""
