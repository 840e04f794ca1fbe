"""`compare` for anything that users hand over, by the strongest route that both sides allow."""

from __future__ import annotations

import math
from collections.abc import Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from functools import cached_property, partial
from numbers import Integral
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

import numpy as np

from netident import comparison, formats
from netident.arrays import DEFAULT_SEED, Seed
from netident.comparison import Comparison, Verdict
from netident.comparison.checker.lost_digits import part_when_run
from netident.comparison.checker.overflow import may_overflow
from netident.comparison.classes import ClassRule
from netident.comparison.dense.deciding import DEFAULT_TIMEOUT, check_options
from netident.comparison.weights.diffing import (
    CheckpointComparison,
    compare_checkpoints,
    compare_tensors,
)
from netident.comparison.weights.settings import differing_files, differing_settings, files_left_out
from netident.comparison.witnesses.runtimes import OnnxRuntime
from netident.errors import InputError, MissingExtraError
from netident.formats import examples, open_tensors
from netident.formats.checkpoint.config import NoArchitectureError, read_config
from netident.formats.checkpoint.tensors import IN_A_FOLDER
from netident.formats.failures import OtherPathError
from netident.network import BoxLike, Network
from netident.parallel import Progress, silent
from netident.routing.files import blame_header
from netident.routing.ports import need_pairing, witness_shaper
from netident.routing.sides import Side, with_advice
from netident.scope import Scope, merged

if TYPE_CHECKING:
    from netident.comparison.data import DataComparison
    from netident.comparison.whole import WholeComparison
    from netident.model import Model

AnyComparison: TypeAlias = "Comparison | WholeComparison | DataComparison | CheckpointComparison"
_Result = TypeVar("_Result", "Comparison", "WholeComparison")


def compare(
    a: Any,
    b: Any,
    *,
    example: Any = None,
    data: Any = None,
    batch: int | None = None,
    skip_padding: bool = False,
    only: str | Sequence[str] = (),
    box: BoxLike | None = None,
    atol: float | None = None,
    exact: bool = False,
    same_class: bool = False,
    margin: float | None = None,
    confidence: float | None = None,
    lowest: bool = False,
    timeout: float | None = None,
    rng: Seed = DEFAULT_SEED,
    device: str | None = None,
    executor: Executor | None = None,
    progress: Progress = silent,
) -> AnyComparison:
    """Show that two models are the same function, or find an input at which they differ.

    Each is a `Network`, the path of a model file or of a Hugging Face folder, or a torch module.
    Two dense networks get a proof, other models a randomised test, and weights without a graph a
    diff. Differences that come from rounding the weights do not count.

    Args:
        example: An input that gives shapes and types: an array, a tuple, or a dictionary by input
            name. The witness has the same form. Files and folders need none.
        data: Ask about these inputs only, with each model run as it would be deployed: an array
            with one row for each, a tuple or dictionary of such arrays, or the path of a `.npz`
            file, a `.npy` file or a table.
        batch: With `data`: the rows of each call. By default one, where it changes the results.
        skip_padding: With `data`: leave out the positions at which `attention_mask` is zero.
        only: With `data`: the names of the outputs to compare, if not all.
        box: For dense networks: ask about these inputs only.
        atol: The gap that counts as a difference. Gaps grow with the input, so without `box` or
            `data` it is multiplied by `max(1, |x|_inf)`.
        exact: Take the stored weights as exact, so that any gap at all is a difference.
        same_class: With `data` or `box`: ask whether the top class agrees.
        margin: Ask that only where A's best score leads the next by this much.
        confidence: Ask that only where A gives its class at least this probability.
        lowest: The class is the one with the lowest score.
        timeout: Seconds for searching and bounding, by default 30. Matching the weights always
            runs to its end. With `data`, and for a diff, there is no limit unless this is given.
        device: For whole models: a torch device, such as "cuda", for the large products.
        executor: Takes the branches of a box, and the tensors of a diff.
    """
    rule = ClassRule.of(same_class, margin, confidence, lowest)
    only = [only] if isinstance(only, str) else list(only)
    check_question(data, box, rule, batch, skip_padding or bool(only))
    check_options(atol, exact, timeout or 0)
    sides = Side.of(a, formats.load, "A"), Side.of(b, formats.load, "B")
    pair = ModelPair(sides, example, dense_only=box is not None)
    options: dict[str, Any] = {"atol": atol, "exact": exact, "rule": rule, "progress": progress}
    if data is not None:
        options |= {"batch": batch, "skip_padding": skip_padding, "only": only}
        return pair.compare_on_data(data, timeout=timeout, **options)
    options["diff_timeout"] = timeout
    timeout = DEFAULT_TIMEOUT if timeout is None else timeout
    return pair.compare(
        box=box, timeout=timeout, rng=rng, device=device, executor=executor, **options
    )


def check_question(
    data: Any, box: Any, rule: ClassRule | None, batch: int | None, selects_outputs: bool
) -> None:
    if data is not None and box is not None:
        raise InputError("--data asks about some rows and --box about a region. Give one of them.")
    if rule is not None and data is None and box is None:
        raise InputError("--same-class needs the inputs to ask about: give --data or --box.")
    if data is None and (batch is not None or selects_outputs):
        raise InputError("--batch, --only and --skip-padding need --data.")
    if batch is not None and not (isinstance(batch, Integral) and batch > 0):
        raise InputError(f"--batch is a number of rows from 1 up, not {batch!r}.")


@dataclass(eq=False)
class ModelPair:
    """Two sides, each read as far as the other allows.

    Attributes:
        dense_only: Whether an option was given that only a network can honour.
        vouched: Whether the user has said how weights without a graph are wired.
    """

    sides: tuple[Side, Side]
    example: Any = None
    dense_only: bool = False
    vouched: bool = False

    def __post_init__(self) -> None:
        self.example = None if self.example is None else examples.tidied(self.example)
        self._other_path: tuple[str, int | None] | None = None

    def compare(
        self,
        *,
        box: BoxLike | None = None,
        rule: ClassRule | None = None,
        device: str | None = None,
        executor: Executor | None = None,
        diff_timeout: float | None = None,
        progress: Progress = silent,
        **options: Any,
    ) -> AnyComparison:
        if self.networks is not None:
            dense = self._as_networks(
                self.networks, box=box, rule=rule, executor=executor, progress=progress, **options
            )
            if box is not None:
                return dense
            is_plain = options.get("atol") is None and not options.get("exact")
            if is_plain and dense.verdict is Verdict.UNDECIDED and self._may_part_when_run():
                whole = self._as_models(self.models(), device=device, progress=progress, **options)
                if whole.verdict is Verdict.DIFFERENT:
                    return whole
            return self._with_next_question(dense)
        if self.lacks_a_graph:
            return self._as_weights(executor, progress, diff_timeout)
        try:
            models = self.models(progress)
        except NoArchitectureError as error:
            return replace(self._as_weights(executor, progress, diff_timeout), notes=(str(error),))
        except MissingExtraError as error:
            # transformers names the architecture in every folder that it writes.
            if all(side.kind == "folder" and not _names_its_class(side) for side in self.sides):
                return replace(
                    self._as_weights(executor, progress, diff_timeout), notes=(str(error),)
                )
            if (same := self._if_identical()) is None:
                raise
            return same
        result = self._as_models(models, device=device, progress=progress, **options)
        if result.verdict is Verdict.UNDECIDED and (same := self._if_identical()) is not None:
            return same
        return self._with_next_question(result)

    def compare_on_data(
        self,
        data: Any,
        *,
        atol: float | None,
        exact: bool,
        timeout: float | None,
        progress: Progress = silent,
        **options: Any,
    ) -> DataComparison:
        from netident.comparison.data import compare_on_data
        from netident.formats.data import open_data
        from netident.routing.runners import open_runners

        rows = open_data(data)
        if not self.dense_only and any(
            x.kind in ("weights", "state") and x.is_more_than_a_chain for x in self.sides
        ):
            raise InputError(
                "Weights without a graph cannot be run on data. Load them into their modules, "
                "or name their Hugging Face folders."
            )
        a, b = open_runners(self.sides, rows, self.example, self.dense_only, progress)
        limits: dict[str, Any] = {
            "atol": 0.0 if exact else atol,
            "timeout": math.inf if timeout is None else timeout,
        }
        result = compare_on_data(a, b, rows, progress=progress, **limits, **options)
        scope = merged(*(x.model.network.scope for x in (a, b) if hasattr(x.model, "network")))
        return replace(result, scope=merged(self.scope((a.model, b.model)), scope))

    def _with_next_question(self, result: _Result) -> _Result:
        """A quantised copy is meant to differ, so that verdict is not what its user needs."""
        if result.verdict is Verdict.EQUIVALENT:
            return result
        labels = [x for x, side in zip("AB", self.sides, strict=True) if side.is_quantised]
        if not labels:
            return result
        note = (
            f"{labels[0] + ' is' if len(labels) == 1 else 'Both are'} quantised, so small gaps are "
            "expected. To see whether they matter on your inputs, add --data FILE, with "
            "--same-class or --atol to pass or fail."
        )
        changes: dict[str, Any] = {"notes": (*result.notes, note)}
        if len(labels) == 1 and result.first_difference is not None:
            cause = f"only {labels[0]} is quantised"
            changes["first_difference"] = replace(result.first_difference, cause=cause)
        return replace(result, **changes)

    @cached_property
    def networks(self) -> tuple[Network, Network] | None:
        """Both sides as dense networks, if they are."""
        in_memory = any(x.kind == "onnx" and x.path is None for x in self.sides)
        if not self.dense_only and (in_memory or not self._may_be_dense()):
            return None
        found: list[Network | None] = [None, None]
        for index in sorted((0, 1), key=lambda k: self.sides[k].kind == "module"):
            side = self.sides[index]
            try:
                if side.kind == "module":
                    found[index] = self._module_as_network(side, found[1 - index])
                else:
                    found[index] = side.network
            except InputError as error:
                if isinstance(error, OtherPathError):
                    self._other_path = side.name, error.batch
                if self.dense_only and side.kind == "module":
                    raise InputError(
                        f"A box or a part needs dense networks, and {side.name} is none. {error}"
                    ) from error
                if self.dense_only or side.kind not in ("module", "onnx"):
                    raise with_advice(side, error) from error
                return None
        a, b = found
        assert a is not None
        assert b is not None
        if not self.dense_only and (a.is_quantised or b.is_quantised):
            return None  # Matching neurons needs continuous activations. Bounding a box does not.
        is_free = {side.kind for side in self.sides} <= {"module", "onnx"} and not self.dense_only
        return None if is_free and need_pairing(a, b) else (a, b)

    @property
    def lacks_a_graph(self) -> bool:
        kinds = [side.kind for side in self.sides if side.is_more_than_a_chain]
        return (
            "weights" in kinds or "state" in kinds or (not kinds and self._are_configured_apart())
        )

    def models(self, progress: Progress = silent) -> tuple[Model, Model]:
        """Both sides as whole models. A side that knows its inputs lends them to the other."""
        found: dict[int, Model] = {}
        for index in sorted((0, 1), key=lambda k: _how_pliant(self.sides[k])):
            side, other = self.sides[index], found.get(1 - index)
            if side.kind in ("folder", "onnx"):
                progress(f"Opening {side.name}")
            found[index] = side.model(self.example, other.inputs if other else ())
        return found[0], found[1]

    def scope(self, models: tuple[Model, Model]) -> tuple[Scope, ...]:
        folders = [side.source for side in self.sides if side.kind == "folder"]
        own = [x.network.scope for x in self.sides if "network" in vars(x) and x.kind != "onnx"]
        return merged(*own, *(getattr(x, "scope", ()) for x in models), files_left_out(folders))

    def _may_part_when_run(self) -> bool:
        """Only a run of the originals shows what becomes of a step that folding has removed."""
        if self.dense_only or any(side.kind not in ("module", "onnx") for side in self.sides):
            return False
        assert self.networks is not None
        is_narrow = any(x.cast or may_overflow(x, None) for x in self.networks)
        return is_narrow or part_when_run(*self.networks, None)

    def _may_be_dense(self) -> bool:
        return not (any(x.is_more_than_a_chain for x in self.sides) or self._are_configured_apart())

    def _are_configured_apart(self) -> bool:
        """If nobody vouches for a chain, a setting that we do not know may change it."""
        paths = [x.source for x in self.sides if x.kind in ("folder", "weights")]
        if self.vouched or len(paths) < 2:
            return False
        with open_tensors(paths[0]) as a, open_tensors(paths[1]) as b:
            is_configured = all(x.description is None and read_config(x.path) for x in (a, b))
            are_folders = any(path.is_dir() for path in paths)
            return is_configured and bool(
                differing_settings(a, b) or (are_folders and differing_files(a, b))
            )

    def _module_as_network(self, side: Side, other: Network | None) -> Network:
        """A convolution, or a layer along a sequence, is better left rolled up."""
        is_needed = self.dense_only or any(x.kind not in ("module", "onnx") for x in self.sides)
        shares = ("Conv", "Embedding", "Attention")
        if not is_needed and any(
            x in type(y).__name__ for y in side.source.modules() for x in shares
        ):
            raise InputError("It is not dense.")
        network = side.module_as_network(self.example, other)
        takes_rows = all(x.ndim <= 2 for x in examples.arrays_in(self.example).values())
        if not (is_needed or takes_rows):
            unrolled = sum(x.size for layer in network.layers for x in layer.weights.values())
            if unrolled > sum(x.numel() for x in side.source.parameters()):
                raise InputError("It is not dense.")
        return network

    def _as_networks(self, networks: tuple[Network, Network], **options: Any) -> Comparison:
        a, b = networks
        shaped = None if self.example is None else witness_shaper(self.example, a)
        runtimes = [OnnxRuntime.of(x.path, y) for x, y in zip(self.sides, networks, strict=True)]
        result = comparison.compare(a, b, runtimes=runtimes, **options)
        result = blame_header(result, [side.path for side in self.sides])
        if shaped is None or result.witness is None:
            return result
        return replace(result, witness=shaped(result.witness), row=result.witness)

    def _as_models(self, models: tuple[Model, Model], **options: Any) -> WholeComparison:
        from netident.comparison.whole import compare_whole

        names = [[port.name for port in model.inputs] for model in models]
        arrays = None if self.example is None else self._by_input(names)
        # The dense reader may have seen a module take another path, which no usual trial would.
        name, batch = self._other_path or (None, None)
        result = compare_whole(*models, example=arrays, batches=[batch] if batch else [], **options)
        if name is not None and batch is None:
            note = f"{name} gives other values in another mode of gradients, which is not covered."
            result = replace(result, notes=(*result.notes, note))
        witness = result.witness
        if witness is not None and arrays is not None and arrays.keys() == witness.keys():
            witness = examples.in_form_of(self.example, [witness[name] for name in arrays])
        elif witness is not None and arrays is not None and len(arrays) == len(witness) == 1:
            witness = examples.in_form_of(self.example, [*witness.values()])
        proof = result.proof and replace(result.proof, opener=partial(_open, self.example))
        return replace(result, witness=witness, proof=proof, scope=self.scope(models))

    def _by_input(self, names: list[list[str]]) -> dict[str, np.ndarray]:
        if self.sides[0].kind in ("module", "folder"):  # Its inputs were made from the example.
            arrays = map(examples.as_numpy, examples.arrays_in(self.example).values())
            return dict(zip(names[0], arrays, strict=True))
        return examples.by_input(self.example, *names)

    def _as_weights(
        self, executor: Executor | None, progress: Progress, timeout: float | None = None
    ) -> CheckpointComparison:
        a, b = self.sides
        kinds = {a.kind, b.kind}
        if kinds <= {"weights", "folder"}:
            result = compare_checkpoints(
                a.source, b.source, timeout=timeout, executor=executor, progress=progress
            )
            has_folders = all(_has_a_folder(side) for side in self.sides) and "weights" in kinds
            hint = "Each has a config.json beside it: name the two folders to run the models."
            return replace(result, notes=(hint,) * has_folders)
        if kinds & {"network", "file"}:
            # The reader says what the tensors hold besides a chain, and how to pick one.
            _ = a.network, b.network
        graph = (f"the graph, which only {'AB'[b.kind == 'onnx']} has",) * ("onnx" in kinds)
        return compare_tensors(
            (a.tensors(), b.tensors()), lambda *_: graph, timeout=timeout, progress=progress
        )

    def _if_identical(self) -> CheckpointComparison | None:
        """Two folders with the same contents need no model."""
        if any(side.kind != "folder" for side in self.sides):
            return None
        with open_tensors(self.sides[0].source) as a, open_tensors(self.sides[1].source) as b:
            if a.shapes != b.shapes or differing_settings(a, b):
                return None
        result = self._as_weights(None, silent)
        return result if result.exact else None


def _open(example: Any, a: Any, b: Any) -> tuple[Model, Model]:
    sides = Side.of(a, formats.load, "A"), Side.of(b, formats.load, "B")
    return ModelPair(sides, example).models()


def _how_pliant(side: Side) -> int:
    if side.kind == "module":
        from netident.formats.aten.settings import is_pretrained_kind

        return 2 if is_pretrained_kind(side.source) else 3
    return int(side.kind == "folder")


def _names_its_class(side: Side) -> bool:
    with open_tensors(side.source) as tensors:
        return bool(read_config(tensors.path).get("architectures"))


def _has_a_folder(side: Side) -> bool:
    with open_tensors(side.source) as tensors:
        return bool(read_config(tensors.path)) and tensors.path.name in IN_A_FOLDER
