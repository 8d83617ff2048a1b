"""Small models trained from scratch: the commands of `chainprobe lab`. `chainprobe.load` takes a model's result."""

from . import _settings, _signatures

for _name in _settings.COMMANDS:
    if _name.startswith("lab "):
        globals()[_name.removeprefix("lab ")] = _signatures.function_of(_name, __name__)
