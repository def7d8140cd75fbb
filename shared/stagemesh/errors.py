"""The errors that reach users."""


class RequestError(Exception):
    """Ends one request. The client gets an OpenAI error object with this status, naming `param`."""

    def __init__(self, message: str, param: str | None = None, status: int = 400, code: str | None = None) -> None:
        super().__init__(message)
        self.message, self.param, self.status, self.code = message, param, status, code


class SetupError(Exception):
    """Stops a command. The operator sees the message alone, so it should say what to change."""


class EngineDead(Exception):
    """A stage can serve nothing more. Its worker exits, so that another replica resumes its requests."""
