"""The ways in which lmkiln ends short of success, each with its exit status."""


class KilnError(Exception):
    """A failure whose message is all that the user needs: it is shown without a traceback."""

    exit_status = 1


class InputError(KilnError):
    """A fault in the recipe, the input or the command."""

    exit_status = 2


class BadFile(InputError):
    """An input file that cannot be read. `name` is the file's, as the source lists it."""

    def __init__(self, message: str, name: str = "") -> None:
        super().__init__(message)
        self.name = name


class FileChanged(BadFile):
    """An input file that was written to while it was read. A later try may succeed."""

    exit_status = KilnError.exit_status


class Damaged(KilnError):
    """A stored file that is not as it was written. `problem` is `damaged` or `missing`."""

    def __init__(self, path: object, problem: str = "damaged", way_out: str = "Restore it from a copy") -> None:
        super().__init__(str(path), problem, way_out)
        self.path = str(path)
        self.problem = problem
        self.way_out = way_out

    def __str__(self) -> str:
        return f"{self.path} is {self.problem}. {self.way_out}"


class Stopped(KilnError):
    """The run was asked to stop. The same command resumes it."""

    exit_status = 75


class Interrupted(BaseException):
    """A signal asked the command to stop. It is no `Exception`, so that no handler on the way out swallows it."""


def how_to_install(extra: str) -> str:
    """Return the advice on installing an extra, for the end of a message."""
    pip = "pip install --no-build-isolation" if extra == "flash" else "pip install"
    return f"run {pip} '.[{extra}]' in lmkiln's folder, or {pip} 'lmkiln[{extra}] @ git+URL'"


def missing_extra(feature: str, extra: str) -> InputError:
    return InputError(f"{feature} needs the extra `{extra}`: {how_to_install(extra)}")
