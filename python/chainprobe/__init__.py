"""Looks inside frozen language models.

    >>> import chainprobe
    >>> model = chainprobe.load("smollm2-135m")
    >>> result = model.reach(depths=[1, 2, 3], n=50)

Each command of the command line is a method of `Model`, or a function here or in `chainprobe.lab`, and gives a
`Result`. `Model.batch` is for experiments of your own. Layer L is the residual stream entering block L.
"""

from . import _native, lab
from ._batch import Batch, Generated, Metric, Prediction, Read, Results, Run
from ._commands import export, models, report, study
from ._dictionary import Dictionary
from ._edit import Edit
from ._errors import ChainprobeWarning, Error, InputError, ModelError, RunError
from ._model import Model, load
from ._result import Figure, Result

__version__: str = _native.VERSION
HAS_CUDA: bool = _native.HAS_CUDA

__all__ = [
    "HAS_CUDA",
    "Batch",
    "ChainprobeWarning",
    "Dictionary",
    "Edit",
    "Error",
    "Figure",
    "Generated",
    "InputError",
    "Metric",
    "Model",
    "ModelError",
    "Prediction",
    "Read",
    "Result",
    "Results",
    "Run",
    "RunError",
    "export",
    "lab",
    "load",
    "models",
    "report",
    "study",
]
