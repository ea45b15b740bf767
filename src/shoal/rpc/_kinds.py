"""The kinds of message that make up calls."""

CALL = 0  # (function, args, kwargs)
METHOD = 1  # (name, args, kwargs), on the value of the RRef that is the message's subject
FETCH = 2  # the value of the subject
REPLY = 3
FAILURE = 4
