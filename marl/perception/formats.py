"""Self-contained models: TorchScript, `torch.export` and ONNX files, and Hugging Face repos."""

import importlib
import io
import mmap
import re
import tempfile
import warnings
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import IO, Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from marl.errors import WeightsError
from marl.perception import batches
from marl.perception.backbone.settings import HUB
from marl.perception.batches import Nested
from marl.processes.events import cause_of

ONNX_PLACEHOLDER = "marl::Perception"  # the node that stands for an ONNX model while a policy is exported
ONNX_FLOATS = {"tensor(float)": torch.float32, "tensor(float16)": torch.float16}
EXPORTED_GPU = re.compile(rb'\{"type": "cuda", "index": \w+\}')  # a device, in the JSON of a .pt2
ONNX_LOCATION = re.compile(rb"\n\x08location\x12([\x01-\x7f])")  # in protobuf, before a data file's name


class Origin(NamedTuple):
    """Where a module came from, and which files besides its state dict determine its outputs."""

    source: str
    files: list[Path]
    revision: str = ""  # a Hub repo's commit

    def mark(self, module: nn.Module) -> nn.Module:
        """Records this origin on the module, and returns the module. TorchScript rejects `setattr`."""
        vars(module)["marl_origin"] = self
        return module


def origins(module: nn.Module) -> list[Origin]:
    """The recorded origins of a module and its submodules."""
    return [origin for part in module.modules() if (origin := vars(part).get("marl_origin"))]


def open_model(source: str, device: str, timm_head: bool = True) -> nn.Module:
    """Loads the model in a file, a folder or a Hub repo. A file's format is detected from its content.

    Without `timm_head`, a timm repo gives its features in place of logits.
    """
    path = Path(source)
    if source.startswith(HUB) or path.is_dir():
        return _from_hub(source, timm_head)
    if not path.is_file():
        raise WeightsError(f"There is no model file {source}. A Hugging Face repo is named {HUB}OWNER/NAME.")
    try:
        if not (names := archive_names(path)):
            if ".onnx" not in (path.suffix, path.resolve().suffix):
                raise ValueError("it is neither a torch archive nor an .onnx file")
            return Origin(source, _onnx_files(path.resolve())).mark(Onnx(path.resolve(), device))
        if "constants.pkl" in names:
            with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
                return Origin(source, [path]).mark(torch.jit.load(path, map_location=device))
        if "archive_format" in names:
            return Origin(source, [path]).mark(Exported(path, device))
        raise ValueError("it holds only weights")
    except WeightsError:
        raise
    except Exception as error:
        raise WeightsError(
            f"{source} cannot be loaded as a TorchScript, torch.export or ONNX model. {cause_of(error)}\n"
            "For a weights file, also give the module: load_model(Net, weights=FILE), or in an experiment, "
            "`perception: {model: module:Net, weights: FILE}`."
        ) from error


def archive_names(path: Path) -> set[str]:
    """The file names inside a torch zip archive, which identify its format. Empty for any other file."""
    if not zipfile.is_zipfile(path):
        return set()
    with zipfile.ZipFile(path) as archive:
        return {Path(name).name for name in archive.namelist()}


class Exported(nn.Module):
    """A `torch.export` program."""

    def __init__(self, path: Path, device: str) -> None:
        from torch.export.passes import move_to_device_pass

        super().__init__()
        with _saved_on_cpu(path) as file:
            program = move_to_device_pass(torch.export.load(file), device)
        first = next(node for node in program.graph.nodes if node.name in program.graph_signature.user_inputs)
        self.input_shape, self.program = list(first.meta["val"].shape), program.module()

    def train(self, mode: bool = True) -> Self:
        """Does nothing: an exported program's mode is fixed, and its own `train` raises."""
        return self

    def forward(self, *inputs: object, **named_inputs: object) -> object:
        call = inputs, named_inputs
        return _in_batches_of(self.input_shape[0], lambda piece: self.program(*piece[0], **piece[1]), call)


@contextmanager
def _saved_on_cpu(path: Path) -> Iterator[IO[bytes]]:
    """A .pt2 file that names no GPU, since `torch.export.load` has no `map_location`."""
    with zipfile.ZipFile(path) as archive:
        texts = {name: archive.read(name) for name in archive.namelist() if name.endswith(".json")}
        names_gpu = any(map(EXPORTED_GPU.search, texts.values()))
        with tempfile.TemporaryFile() if names_gpu else path.open("rb") as file:
            if names_gpu:
                with zipfile.ZipFile(file, "w") as copy:
                    for name in archive.namelist():
                        copy.writestr(name, _entry_on_cpu(name, archive.read(name)))
                file.seek(0)
            yield file


def _entry_on_cpu(name: str, content: bytes) -> bytes:
    if name.endswith(".json"):
        return EXPORTED_GPU.sub(b'{"type": "cpu", "index": null}', content)
    if zipfile.is_zipfile(io.BytesIO(content)):  # the sample inputs, from torch.save
        torch.save(torch.load(io.BytesIO(content), "cpu", weights_only=True), moved := io.BytesIO())
        return moved.getvalue()
    return content


class Onnx(nn.Module):
    """An ONNX Runtime session as a module. Multiple outputs are returned as a dict, by name."""

    takes_host_inputs = True  # the runtime makes its own copies

    def __init__(self, path: Path, device: str) -> None:
        super().__init__()
        runtime, place = _optional("onnxruntime", "An ONNX model"), torch.device(device)
        options, providers = runtime.SessionOptions(), list[object](["CPUExecutionProvider"])
        options.intra_op_num_threads = torch.get_num_threads()
        if place.type == "cuda":
            providers.insert(0, ("CUDAExecutionProvider", {"device_id": place.index or 0}))
        self._session = session = runtime.InferenceSession(str(path), options, providers)
        if place.type == "cuda" and "CUDAExecutionProvider" not in session.get_providers():
            raise WeightsError(
                f"onnxruntime cannot use {device}. Set devices.perception=cpu, or install its GPU build. "
                "The two share their files, so first run `pip uninstall onnxruntime onnxruntime-gpu`, and "
                "then `pip install onnxruntime-gpu`."
            )
        self._inputs = {each.name: ONNX_FLOATS.get(each.type) for each in session.get_inputs()}
        self._outputs = [each.name for each in session.get_outputs()]
        self.path, self.input_shape = path, session.get_inputs()[0].shape
        self._made: dict[object, list[tuple[torch.dtype, list[int]]]] = {}  # outputs, by the inputs' shapes

    def forward(self, *inputs: Tensor, **named_inputs: Tensor) -> object:
        by_name = dict(zip(self._inputs, inputs, strict=False)) | named_inputs
        return _in_batches_of(self.input_shape[0], self._run, by_name)

    def _run(self, inputs: dict[str, Tensor]) -> object:
        inputs = {name: each.to("cpu", self._inputs.get(name)) for name, each in inputs.items()}
        kind = tuple(tuple(map(int, each.shape[1:])) for each in inputs.values())
        if torch.compiler.is_exporting():  # which follows a real call
            given, rows = list(inputs.values()), next(iter(inputs.values())).shape[0]
            dtypes, shapes = zip(*((dtype, [rows, *shape]) for dtype, shape in self._made[kind]), strict=True)
            outputs = torch.onnx.ops.symbolic_multi_out(
                ONNX_PLACEHOLDER, given, dtypes=dtypes, shapes=shapes, version=1
            )
        else:
            arrays = {name: each.contiguous().numpy() for name, each in inputs.items()}
            outputs = list(map(torch.from_numpy, self._session.run(None, arrays)))
            self._made[kind] = [(each.dtype, list(each.shape[1:])) for each in outputs]
        return outputs[0] if len(outputs) == 1 else dict(zip(self._outputs, outputs, strict=True))


def _onnx_files(path: Path) -> list[Path]:
    """The ONNX file, plus any external data files that hold its weights."""
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        names = {content[each.end() : each.end() + each[1][0]] for each in ONNX_LOCATION.finditer(content)}
    beside = (path.parent / name.decode(errors="replace") for name in sorted(names))
    return [path, *filter(Path.is_file, beside)]


def _in_batches_of(rows: object, run: Callable[[Nested], object], inputs: object) -> object:
    """Runs a model that was saved with a fixed batch size, padding the last batch with repeated rows."""
    if not isinstance(rows, int) or (size := batches.batch_size(inputs)) is None or size == rows:
        return run(inputs)

    def piece(start: int) -> object:
        taken = [min(start + row, size - 1) for row in range(rows)]
        return batches.map_leaves(lambda leaf: leaf[taken] if torch.is_tensor(leaf) else leaf, inputs)

    pieces = [run(piece(start)) for start in range(0, size, rows)]
    return batches.rows(batches.join(pieces), 0, size)


def _from_hub(source: str, timm_head: bool) -> nn.Module:
    """A repo's model, with the head that it was saved with. No code from the repo runs."""
    transformers, (repo, revision) = _optional("transformers", "A Hugging Face model"), _located(source)
    try:
        options = {"revision": revision, "trust_remote_code": False}
        config = transformers.AutoConfig.from_pretrained(repo, **options)
        kind = getattr(transformers, (config.architectures or [""])[0], transformers.AutoModel)
        if config.model_type == "timm_wrapper" and timm_head and config.num_labels:  # it names no class
            kind = transformers.AutoModelForImageClassification
        # transformers 5 loads in the saved dtype, but here only `half` sets the precision.
        return hub_origin(source, "config.json").mark(
            kind.from_pretrained(repo, config=config, **options).float()
        )
    except ImportError as error:  # a missing library, such as timm
        if missing := next(iter(re.findall(r"requires the (\S+) library", str(error))), error.name):
            problem = f"needs {missing}. Run: pip install {missing}"
        else:  # transformers wraps the error of a library that is installed but broken
            problem = (
                f"cannot be imported. {cause_of(error.__cause__ or error)} Check that the installed versions "
                "of torch, torchvision and transformers suit each other."
            )
        raise WeightsError(f"The Hugging Face model {repo!r} {problem}") from error
    except (OSError, ValueError) as error:
        raise WeightsError(
            f"The Hugging Face model {repo!r} cannot be loaded ({_first_sentence(error)}). Check its name, "
            "run `hf auth login` if it is private, or download it elsewhere and name its folder."
        ) from error


def hub_origin(source: str, *names: str) -> Origin:
    """The `Origin` of a model that was just loaded from the files `names` of a folder or a Hub repo."""
    repo, revision = _located(source)
    if Path(repo).is_dir():
        return Origin(source, [file for name in names if (file := Path(repo, name)).is_file()])
    from huggingface_hub import try_to_load_from_cache  # comes with transformers

    cached = (try_to_load_from_cache(repo, name, revision=revision) for name in names)
    files = [Path(each) for each in cached if isinstance(each, str)]
    return Origin(source, files, files[0].parent.name if files else "")  # the cache folder is the commit


def _located(source: str) -> tuple[str, str | None]:
    """Splits `hf:OWNER/NAME@REVISION` into repo and revision. A folder is returned with no revision."""
    if not source.startswith(HUB):
        return source, None
    repo, _, revision = source.removeprefix(HUB).partition("@")
    return repo, revision or None


def hub_processor(source: str) -> Any:
    """The image processor of a folder or a Hub repo."""
    transformers, (repo, revision) = _optional("transformers", "A Hugging Face model"), _located(source)
    try:
        return transformers.AutoImageProcessor.from_pretrained(
            repo, revision=revision, trust_remote_code=False
        )
    except (ImportError, OSError, ValueError) as error:
        message = f"The image processor of {repo!r} cannot be loaded: {_first_sentence(error)}."
        raise WeightsError(message) from error


def _first_sentence(error: Exception) -> str:
    return re.split(r"\.\s|\n", str(error).strip())[0].removesuffix(".")


def _optional(package: str, user: str) -> ModuleType:
    try:
        return importlib.import_module(package)
    except ModuleNotFoundError as error:
        raise WeightsError(f"{user} needs {error.name}. Run: pip install 'marl-sim[models]'") from error
