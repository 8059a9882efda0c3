"""Failures whose message is written for the user."""


class StartupError(Exception):
    """A command cannot start. The message is one line that names the cause."""


class NotNative(Exception):
    """Only transformers can run a checkpoint. The message says why, as in "its model_type is 'gpt2'"."""


class RequestError(Exception):
    """One request cannot be served. The fields are those of OpenAI's error object."""

    def __init__(self, message: str, param: str | None = None, code: str | None = None, status: int = 400) -> None:
        super().__init__(message)
        self.message = message
        self.param = param
        self.code = code
        self.status = status


def explain_loading(what: str, error: Exception) -> StartupError:
    """One line for transformers' failure to load something."""
    if "trust_remote_code" in str(error):
        return StartupError(f"{what} needs code of its own: read that, and then pass --trust-remote-code")
    cause = str(error).strip().partition("\n")[0] or type(error).__name__
    return StartupError(f"cannot load {what}: {cause}")
