"""Failures whose message is written for the user."""


class StartupError(Exception):
    """A command cannot start. The message is one line that names the cause."""


class RequestError(Exception):
    """One request cannot be served. The fields are those of OpenAI's error object."""

    def __init__(self, message: str, param: str | None = None, code: str | None = None, status: int = 400) -> None:
        super().__init__(message)
        self.message = message
        self.param = param
        self.code = code
        self.status = status
