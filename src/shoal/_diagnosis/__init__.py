"""Turns a dead, stuck or disagreeing rank into an error that names it. Start reading at monitor.py."""
