"""The commands outside the lab. `python/stubs.py` writes their types into `_commands.pyi`."""

from . import _calls, _settings, _signatures


class Commands(_calls.Loaded):
    """The commands that run a model."""


for _command in _settings.COMMANDS.values():
    if _signatures.is_method(_command):
        setattr(Commands, _command.name, _signatures.function_of(_command.name, "chainprobe", as_method=True))

export = _signatures.function_of("export", "chainprobe")
models = _signatures.function_of("models", "chainprobe")
report = _signatures.function_of("report", "chainprobe")
study = _signatures.function_of("study", "chainprobe")
