"""Exceptions whose messages are written for the user."""


class StartupError(Exception):
    """A command cannot start. The message is one line that names the cause."""


class NeedsTransformers(Exception):
    """The native decoder does not support a checkpoint, so it has to run through transformers.

    The message gives the reason, such as "its model_type is 'gpt2'".
    """


class RequestError(Exception):
    """One request cannot be served. `param` and `code` are those of OpenAI's error object; `status` is for HTTP."""

    def __init__(self, message: str, param: str | None = None, code: str | None = None, status: int = 400) -> None:
        super().__init__(message)
        self.message = message
        self.param = param
        self.code = code
        self.status = status


def loading_error(what: str, error: Exception) -> StartupError:
    """Condense an exception from transformers, raised while loading `what`, into a one-line StartupError."""
    if "trust_remote_code" in str(error):
        return StartupError(f"{what} needs code of its own: read that, and then pass --trust-remote-code")
    first_line = str(error).strip().partition("\n")[0]
    return StartupError(f"cannot load {what}: {first_line or type(error).__name__}")


def logits_not_finite() -> RequestError:
    return RequestError("the model's logits are not finite", code="model_failed", status=500)
