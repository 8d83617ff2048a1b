"""The exceptions. An argument of the wrong type is Python's own `TypeError`."""


class Error(Exception):
    """The base of chainprobe's exceptions."""


class InputError(Error, ValueError):
    """Something that was given is wrong: a setting, a row, a site, a position or a shape.

    `kind` is "setting", "file", "model", "memory", "occupied" or "other". `setting` is the keyword at fault, if one is.
    """

    def __init__(self, message: str, kind: str = "other", setting: str | None = None) -> None:
        super().__init__(message)
        self.kind = kind
        self.setting = setting


class ModelError(InputError):
    """`load` could not open the model, or cannot run it as asked."""


class RunError(Error, RuntimeError):
    """The work could not be done for another reason, such as a full disk or an overflow."""


class ChainprobeWarning(UserWarning):
    """Something that could mislead, or that failed without ending the work."""


for _public in (Error, InputError, ModelError, RunError, ChainprobeWarning):
    _public.__module__ = "chainprobe"
