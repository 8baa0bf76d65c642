"""How a loop ends, other than by finishing."""


class ConvoyError(RuntimeError):
    """This process is out of the job. `status` names the kind of error, such as "mismatch" or "timeout"."""

    def __init__(self, message: str, status: str = "invalid") -> None:
        super().__init__(message)
        self.status = status


class Departure(SystemExit):
    """This replica left on request ("left"), or the run finished without it ("late").

    Its model is not the final one, so the code after the loop must not run. Uncaught, it exits with status 0.
    """

    def __init__(self, status: str) -> None:
        super().__init__(0)
        self.status = status
