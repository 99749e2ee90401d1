"""The base class of errors that are shown to users."""


class MaculinkError(Exception):
    """An error shown without a traceback. The message gives the cause and the next step."""
