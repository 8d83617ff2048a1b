"""A command's call: from keywords to settings and input files, and from its folder to a `Result`."""

import difflib
import hashlib
import json
import os
import shutil
import sysconfig
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from . import _inputs, _native
from ._errors import Error, InputError, RunError
from ._result import Result
from ._scratch import Scratch
from ._settings import Command, Setting
from ._types import plain, several
from ._work import Work

# The subfolder of a result that holds the inputs that had no file of their own.
INPUTS = "inputs"

# The folders of calls that were interrupted or failed, so that the same call resumes.
_unfinished: dict[str, Scratch] = {}


class Loaded:
    """The attributes of a `Model` that a command's call needs."""

    _name: str
    _native: _native.Model
    # The keywords given to `load`, which are the defaults of the model's commands.
    _defaults: dict[str, Any]


def script() -> str:
    """Where the command is installed, for Slurm's jobs to start it."""
    schemes = [sysconfig.get_default_scheme(), sysconfig.get_preferred_scheme("user")]
    folders = [sysconfig.get_path("scripts", scheme) for scheme in schemes] + os.get_exec_path()
    return shutil.which("chainprobe", path=os.pathsep.join(folders)) or os.path.join(folders[0], "chainprobe")


def _check_alike(keyword: str, models: Iterable[Any]) -> None:
    """Refuses models that were loaded with different keywords, since one call has one set of settings."""
    first, *others = [(own._defaults if isinstance(own, Loaded) else {}) | {"quiet": True} for own in models] or [{}]
    if any(other != first for other in others):
        raise InputError(
            f"those in `{keyword}` were loaded with different keywords, and one call cannot keep them apart"
        )


class Input:
    """A file's bytes, or an unsaved result, stored in the new result's folder under a name with its hash."""

    def __init__(self, keyword: str, content: bytes | Result, suffix: str = "", within: Path = Path()) -> None:
        digest = hashlib.sha256(content).hexdigest() if isinstance(content, bytes) else content["run"]["digest"]
        self.keyword = keyword
        self.content = content
        self.place = Path(INPUTS, f"{keyword}-{digest[:10]}{suffix}")
        # The path that the setting is given, relative to the result's folder.
        self.path = self.place / within

    def write(self, folder: Path) -> None:
        place = folder / self.place
        if isinstance(self.content, Result):
            self.content._copy_to(place, force=False)
            return
        try:
            place.parent.mkdir(parents=True, exist_ok=True)
            place.write_bytes(self.content)
        except OSError as error:
            raise RunError(f"cannot write `{self.keyword}` to {place}: {error.strerror}") from None


class Call:
    def __init__(self, command: Command, keywords: Mapping[str, Any]) -> None:
        self._command = command
        self._model: Loaded | None = None
        self._inputs: list[Input] = []
        # The command's settings. An `Input` among them becomes a path once the result's folder is known.
        self._settings: dict[str, Any] = {}
        given = {keyword: value for keyword, value in keywords.items() if value is not None}
        for keyword, value in given.items():
            setting = self._setting(keyword)
            self._settings[setting.name] = self._converted(setting, value)
        if self._model is not None:
            self._inherit(self._model._defaults)
        # If `chat` is not given, the adapter decides it, so `chat=False` must be passed on as `no_chat`.
        has_adapter = bool({"adapter", "init"} & self._settings.keys())
        if has_adapter and self._settings.get("chat") is False and not {"system", "thinking"} & self._settings.keys():
            self._settings["no_chat"] = True
        self._quiet = bool(self._settings.pop("quiet", False))

    def _setting(self, keyword: str) -> Setting:
        known = self._command.settings
        if keyword in known:
            return known[keyword]
        close = difflib.get_close_matches(keyword, known, n=1)
        way_out = f"did you mean `{close[0]}`?" if close else f"it has {', '.join(known)}"
        raise TypeError(f"{self._command.name} has no keyword `{keyword}`; {way_out}")

    def _converted(self, setting: Setting, value: Any) -> Any:
        keyword = setting.keyword
        if isinstance(value, Loaded) and setting.form in ("model", "artifact") and keyword != "adapter":
            self._model = value
            return value._name
        if isinstance(value, Result):
            return self._taken_from(value, setting)
        if setting.takes_many and setting.form in ("artifact", "model") and isinstance(value, list | tuple):
            _check_alike(keyword, value)
            return [path for item in value for path in several(self._converted(setting, item))]
        if isinstance(value, str | os.PathLike) or setting.form not in ("table", "passages", "words"):
            return setting.converted(value)
        if setting.form == "words":
            return self._kept(Input(keyword, _inputs.words(keyword, plain(value)), ".txt"))
        column_of_text = "text" if setting.form == "passages" else "prompt"
        return self._kept(Input(keyword, _inputs.table(keyword, value, column_of_text), ".json"))

    def _kept(self, new: Input) -> Input:
        self._inputs.append(new)
        return new

    def _taken_from(self, result: Result, setting: Setting) -> Any:
        """The value that `setting` takes from an earlier result, as a recipe's step would take it."""
        is_whole_folder = self._command.name == "report"
        # `export` and `study` only pass a model or an adapter on, so they take it as `reach` would.
        command = "reach" if self._command.name in ("export", "study") else self._command.name
        result._check_folder()
        taken = str(result._path) if is_whole_folder else result._taken_by(command, setting.name)
        if result.folder is not None or setting.form not in ("artifact", "model", "passages"):
            return taken

        def kept(path: Path) -> Input:
            if path.is_file():
                return self._kept(Input(setting.keyword, path.read_bytes(), path.suffix))
            return self._kept(Input(setting.keyword, result, within=path.relative_to(result._path)))

        return [kept(Path(path)) for path in taken] if isinstance(taken, list) else kept(Path(taken))

    def _inherit(self, defaults: Mapping[str, Any]) -> None:
        for name, value in defaults.items():
            if name == "thinking" and self._settings.get("chat") is False:
                continue
            if name in self._command.settings:
                self._settings.setdefault(name, value)
            elif self._command.name == "study":
                self._settings["set"] = [f"{name}={str(value).lower()}", *self._settings.get("set", [])]

    def _json(self, folder: Path) -> str:
        return json.dumps(self._settings, default=lambda own: str(folder / own.path))

    def run(self) -> Any:
        """Runs the command, and returns its `Result`, or what it prints if it has no result."""
        out = self._settings.get("out")
        name = self._command.name
        is_transient = name in ("export", "programs") or bool(self._settings.get("dry_run"))
        if out is None and (name == "export" or self._settings.get("slurm")):
            raise InputError(f"{name} writes files here, so it needs `out`")
        if out is not None and not is_transient:
            return self._run_in(Path(out), None)

        key = f"{name} {self._json(Path())}"
        if key in _unfinished:
            try:
                return self._run_unsaved(key, _unfinished[key], is_transient)
            except InputError as error:
                # The folder holds another result once a file that the call names has changed.
                if error.kind != "occupied":
                    raise
        return self._run_unsaved(key, Scratch(name.replace(" ", "-")), is_transient)

    def _run_unsaved(self, key: str, scratch: Scratch, is_transient: bool) -> Any:
        _unfinished.pop(key, None)
        if "out" in self._command.settings and not is_transient:
            self._settings["out"] = str(scratch.folder)
        try:
            return self._run_in(scratch.folder, scratch)
        except BaseException:
            _unfinished[key] = scratch
            raise

    def _run_in(self, folder: Path, scratch: Scratch | None) -> Any:
        for own in self._inputs:
            own.write(folder)
        name = self._command.name
        settings = self._json(folder)
        model = self._model._native if self._model else None
        program = script()
        try:
            reply = Work(self._quiet).run(lambda monitor: _native.call(name, settings, model, program, monitor))
        except Error as error:
            error.args = (self._by_keyword(str(error), folder),)
            raise error from None
        if isinstance(reply, str):
            printed = json.loads(reply)
            return Path(printed) if name == "export" else printed
        return Result(reply, scratch, {str(folder / own.path): f"`{own.keyword}`" for own in self._inputs})

    def _by_keyword(self, message: str, folder: Path) -> str:
        for own in self._inputs:
            message = message.replace(str(folder / own.path), f"`{own.keyword}`")
        return message
