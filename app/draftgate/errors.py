"""Errors that reach a user as a message, without a traceback."""


class DraftgateError(Exception):
    """Something went wrong that the user can act on. The message names the cause and the fix."""

    exit_code = 1

    def __str__(self) -> str:
        # A file's name may not be UTF-8, and messages go into JSON.
        return super().__str__().encode(errors="backslashreplace").decode()


class ConfigError(DraftgateError):
    """A config, a command line or an input file is wrong."""

    exit_code = 2


class RequestError(Exception):
    """A request that the gateway answers itself, in the error shape of the API that was called."""

    def __init__(
        self, status: int, code: str, message: str, *, retry_after: int | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.message = message
        self.retry_after = retry_after
