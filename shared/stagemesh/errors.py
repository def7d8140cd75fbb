"""The errors that reach users."""


class RequestError(Exception):
    """Ends one request. The client gets an OpenAI error object with this status, naming `param`."""

    def __init__(self, message: str, param: str | None = None, status: int = 400, code: str | None = None) -> None:
        super().__init__(message)
        self.message, self.param, self.status, self.code = message, param, status, code


def cancelled() -> RequestError:
    """Only a gateway that was taken for dead is still there to tell a client of this."""
    return RequestError("The request was cancelled, because its gateway was out of touch.", None, 503, "cancelled")


def overloaded(cause: str) -> RequestError:
    return RequestError(f"{cause} Try again soon.", status=429, code="overloaded")


class SetupError(Exception):
    """Stops a command. The operator sees the message alone, so it should say what to change."""


class EngineDead(Exception):
    """A stage can serve nothing more. Its worker exits, so that another replica resumes its requests."""
