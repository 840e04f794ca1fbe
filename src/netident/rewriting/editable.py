"""A whole model opened so that its tensors can be replaced, checked and written back."""

from __future__ import annotations

import copy
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias, cast

import numpy as np

from netident import formats
from netident.arrays import DEFAULT_SEED
from netident.comparison import Verdict
from netident.comparison.dense.deciding import DEFAULT_TIMEOUT
from netident.comparison.whole import WholeComparison, compare_whole
from netident.comparison.whole.ports import find_domain
from netident.display import one_line
from netident.errors import InputError
from netident.files import PathLike, atomic_folder, check_destination, check_new_folder
from netident.formats import examples
from netident.formats.footprint import check_not_part_of
from netident.model import InputPort, Model, Program, Tensors, Weight
from netident.model.coupling import Coupling, couple
from netident.parallel import Progress, silent
from netident.routing.sides import Side

if TYPE_CHECKING:
    from netident.formats.aten.model import TorchModel
    from netident.formats.onnx.whole import OnnxModel
    from netident.formats.onnx.whole.editing import EditedOnnx

Edits: TypeAlias = Mapping[Weight, np.ndarray]


def open_editable(source: Any, example: Any = None, *, label: str = "The model") -> Editable:
    """A torch module, an ONNX model or a Hugging Face folder."""
    side = Side.of(source, formats.load, label)
    example = None if example is None else examples.tidied(example)
    if not has_a_graph(side):
        raise InputError(
            f"{side.name} does not say how its tensors are wired. Pass the torch module, name its "
            "Hugging Face folder, or export it to ONNX."
        )
    return editable_of(side, side.model(example, ()), example)


def has_a_graph(side: Side) -> bool:
    return side.kind in ("module", "onnx") or (side.kind == "folder" and side.is_more_than_a_chain)


def editable_of(side: Side, model: Model, example: Any) -> Editable:
    """For a side that has a graph, and is open already."""
    kind = {"module": _Module, "folder": _Folder, "onnx": _Onnx}[side.kind]
    return kind(side, model, example)


def by_port(side: Side, model: Model, example: Any) -> Tensors | None:
    """The example under the names of the model's inputs."""
    if example is None:
        return None
    names = [port.name for port in model.inputs]
    if side.kind in ("module", "folder"):  # Its inputs were made from the example.
        arrays = map(examples.as_numpy, examples.arrays_in(example).values())
        return dict(zip(names, arrays, strict=True))
    return examples.by_input(example, names)


@dataclass(frozen=True, eq=False)
class Rewritten:
    """A model with new tensors."""

    original: Editable
    make: Callable[[], Any]
    open: Callable[[], AbstractContextManager[Model]]
    write: Callable[[Path], None]

    @cached_property
    def model(self) -> Any:
        """A module for a module or a folder, and an `onnx.ModelProto` for ONNX."""
        return self.make()

    @cached_property
    def in_training(self) -> Model:
        """For an original whose path there was followed."""
        with self.open() as model:
            return cast(Model, _in_training(model))

    def check(
        self,
        *,
        example: Tensors | None = None,
        exact: bool = False,
        timeout: float = DEFAULT_TIMEOUT,
        progress: Progress = silent,
    ) -> WholeComparison:
        """Compare it with the original, by default at the user's example."""
        old = self.original
        compare = partial(
            compare_whole,
            example=example or old.example,
            exact=exact,
            timeout=timeout,
            progress=progress,
        )
        with self.open() as model:
            found = compare(*(_taking(x, example) for x in (old.model, model)))
        if found.verdict is Verdict.EQUIVALENT and example is None:
            failure = self.failure_in_training(compare)
            return found if failure is None else failure
        return found

    def failure_in_training(
        self, compare: Callable[..., WholeComparison] = compare_whole
    ) -> WholeComparison | None:
        """The comparison of the paths that both take in training, unless it passes."""
        if (path := self.original.training).model is None:
            return None
        found = compare(path.model, self.in_training, example=self.original.example)
        return None if found.verdict is Verdict.EQUIVALENT else found

    def save(self, path: PathLike) -> None:
        self.original.check_destination(Path(path))
        self.write(Path(path))


def _in_training(model: Model) -> TorchModel | None:
    from netident.formats.aten.training import in_training

    return in_training(cast("TorchModel", model))


class TrainingPath(NamedTuple):
    """What a module's own code does in training.

    Attributes:
        model, program: None unless it takes other steps there. The program reads the original's
            weights.
        notes: Why it could not be followed.
    """

    is_followed: bool = False
    model: Model | None = None
    program: Program | None = None
    notes: tuple[str, ...] = ()


def _taking(model: Model, inputs: Tensors | None) -> Model:
    """A module's fixed sizes are only those of its example, so others can take their place."""
    if inputs is None:
        return model

    def resized(port: InputPort) -> InputPort:
        sizes = zip(port.shape, inputs[port.name].shape, strict=True)
        return replace(port, shape=tuple(n if isinstance(x, int) else x for x, n in sizes))

    other: Any = copy.copy(model)
    other.inputs = list(map(resized, model.inputs))
    return other


class Editable(ABC):
    """
    Attributes:
        example: The user's, by the names of the inputs.
    """

    def __init__(self, side: Side, model: Model, example: Any) -> None:
        self.side, self.model, self.example = side, model, by_port(side, model, example)

    @cached_property
    def _lowered(self) -> tuple[Tensors, Program]:
        domain, given, programs = find_domain(self.model, self.model, self.example)
        point = domain.draw(domain.sizes, np.random.default_rng(DEFAULT_SEED)) | given
        return domain.feed(0, point), programs[0]

    @property
    def inputs(self) -> Tensors:
        """An ordinary input: the example, as far as there is one."""
        return self._lowered[0]

    @property
    def program(self) -> Program:
        return self._lowered[1]

    @cached_property
    def coupling(self) -> Coupling:
        return self.coupling_of(self.program)

    def coupling_of(self, program: Program) -> Coupling:
        return couple(program, self.saved, self._unread(program), self.training.program)

    @cached_property
    def training(self) -> TrainingPath:
        return TrainingPath()

    def rewritten(self, edits: Edits) -> Rewritten:
        """The arrays may have new shapes, and are cast to the stored types."""
        return self._rewritten({k: x.astype(k.read().dtype, copy=False) for k, x in edits.items()})

    def check_destination(self, path: Path) -> None:
        """Refuse, before the work, a name that this format cannot be written to."""
        self._check_name(path)
        if self.side.path is not None:
            check_not_part_of(path, self.side.path)

    def is_own_kind(self, path: Path) -> bool:
        """Whether the name asks for this format, and not for one that a `Network` is written in."""
        own = "" if self.side.path is None else self.side.path.suffix.lower()
        return path.suffix.lower() == own or path.suffix.lower() not in formats.dispatch.WRITABLE

    @property
    @abstractmethod
    def saved(self) -> Collection[Weight]:
        """The weights that can be replaced."""

    def _unread(self, program: Program) -> dict[str, tuple[int, ...]]:
        read = set(program.weights)
        return {weight.name: weight.shape for weight in self.saved if weight not in read}

    @abstractmethod
    def _rewritten(self, edits: Edits) -> Rewritten: ...

    @abstractmethod
    def _check_name(self, path: Path) -> None: ...


class _Module(Editable):
    @property
    def _traced(self) -> TorchModel:
        return cast("TorchModel", self.model)

    @cached_property
    def saved(self) -> dict[Weight, Hashable]:
        from netident.formats.aten.editing import saved_weights

        return saved_weights(self._traced)

    @cached_property
    def training(self) -> TrainingPath:
        inputs, evaluated = self._lowered
        try:
            if (model := _in_training(self.model)) is None:
                return TrainingPath()
            program = model.lower(inputs)
        except InputError as error:
            cause = one_line(str(error.__cause__ or error)).rstrip(".")
            note = f"Only evaluation mode was checked, since training cannot be followed: {cause}."
            return TrainingPath(notes=(note,))
        own = {weight.name: weight for weight in self._traced.weights}
        program = program.with_weights({x: own[x.name] for x in program.weights if x.name in own})
        if program.has_the_steps_of(evaluated):
            return TrainingPath(True)
        return TrainingPath(True, model, program)

    def _rewritten(self, edits: Edits) -> Rewritten:
        from netident.formats.aten.editing import edited_module

        original = self.side.source if self.side.kind == "module" else self._traced.module
        module = edited_module(original, {self.saved[weight]: x for weight, x in edits.items()})
        model = self._traced.with_module(module, "the rewritten model")
        return Rewritten(
            self, lambda: module, lambda: nullcontext(model), partial(self._write, module)
        )

    def is_own_kind(self, path: Path) -> bool:
        return not self._is_for_a_folder(path) or super().is_own_kind(path)

    def _is_for_a_folder(self, path: Path) -> bool:
        from netident.formats.aten.editing import SUFFIXES

        return path.suffix.lower() not in SUFFIXES

    def _check_name(self, path: Path) -> None:
        from netident.formats.aten.editing import SUFFIXES

        if not self._is_for_a_folder(path):
            check_destination(path)
        elif hasattr(self._traced.module, "save_pretrained"):
            check_new_folder(path)
        else:
            raise InputError(f"Cannot write {path}: name a file ending in {', '.join(SUFFIXES)}.")

    def _write(self, module: Any, path: Path) -> None:
        from netident.formats.aten.editing import save_state_dict

        if not self._is_for_a_folder(path):
            save_state_dict(module, path)
            return
        with atomic_folder(path) as scratch:
            module.save_pretrained(scratch)


class _Folder(_Module):
    @cached_property
    def saved(self) -> dict[Weight, Hashable]:
        from netident.formats.aten.editing import saved_weights
        from netident.formats.pretrained.saving import unsaved_places

        unsaved = unsaved_places(self._traced.module, self.side.source)
        return {
            k: place for k, place in saved_weights(self._traced).items() if place not in unsaved
        }

    def _unread(self, program: Program) -> dict[str, tuple[int, ...]]:
        """Another class, loaded from the same folder, may read the heads that this one drops."""
        with formats.open_tensors(self.side.source) as stored:
            spare = (x for scope in self._traced.scope for x in scope.left_out if x in stored)
            return super()._unread(program) | {name: stored.shapes[name] for name in spare}

    def with_config(self, module: Any, config: Mapping[str, Any]) -> Rewritten:
        """An edited module that this configuration builds."""
        from netident.formats.pretrained.saving import save_like

        model = self._traced.with_module(module, "the rewritten model")
        write = partial(save_like, module, self.side.source, config=config)
        return Rewritten(self, lambda: module, lambda: nullcontext(model), write)

    def _check_name(self, path: Path) -> None:
        if path.suffix.lower() in formats.dispatch.READABLE:
            raise InputError(
                f"Cannot write {path}: {self.side.name} is a Hugging Face folder, and is written "
                "as one. Name a new folder."
            )
        check_new_folder(path)

    def _write(self, module: Any, path: Path) -> None:
        from netident.formats.pretrained.saving import save_like

        save_like(module, self.side.source, path)


class _Onnx(Editable):
    @cached_property
    def saved(self) -> list[Weight]:
        from netident.formats.onnx.whole.editing import saved_weights

        return saved_weights(cast("OnnxModel", self.model).proto, self.model.weights)

    def _unread(self, program: Program) -> dict[str, tuple[int, ...]]:
        """A graph holds all its steps, so only a branch can read what the program does not."""
        return super()._unread(program) if program.guards else {}

    def _rewritten(self, edits: Edits) -> Rewritten:
        from netident.formats.onnx.whole.editing import EditedOnnx

        edited = EditedOnnx(self.side.source, {weight.name: x for weight, x in edits.items()})
        return rewritten_onnx(self, edited)

    def _check_name(self, path: Path) -> None:
        if check_destination(path).suffix.lower() != ".onnx":
            raise InputError(
                f"Cannot write {path}: {self.side.name} is an ONNX graph, and is written as one. "
                "Name a file ending in .onnx."
            )


def rewritten_onnx(original: Editable, edited: EditedOnnx) -> Rewritten:
    return Rewritten(original, edited.in_memory, partial(_opened_onnx, edited), edited.save)


@contextmanager
def _opened_onnx(edited: EditedOnnx) -> Iterator[Model]:
    from netident.formats.onnx.whole import OnnxModel

    if not edited.has_external_data:
        yield OnnxModel(edited.proto, "the rewritten model")
        return
    # A runtime takes a model of over 2 GB only from files.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        edited.save(Path(folder, "model.onnx"))
        yield OnnxModel(Path(folder, "model.onnx"), "the rewritten model")
