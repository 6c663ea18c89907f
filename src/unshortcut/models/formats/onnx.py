"""An ONNX file, as a module that can only be queried."""

import hashlib
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from unshortcut.errors import InputError, first_line, require_extra
from unshortcut.models.stored import unreadable

_INPUT_TYPES = {"tensor(float)": torch.float32, "tensor(float16)": torch.float16, "tensor(double)": torch.float64}
# Operators that pass their input's values on.
_PASSING = {"Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Cast", "QuantizeLinear", "DequantizeLinear"}


class OnnxModule(nn.Module):
    """Runs on the CPU. Takes channels first and batches of any size, whatever the file was exported for."""

    def __init__(self, file: Path) -> None:
        super().__init__()
        for package in ("onnx", "onnxruntime"):
            require_extra(package, "onnx", f"The model {file}")
        import onnx
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 4
        try:
            self._session = onnxruntime.InferenceSession(file, options, providers=["CPUExecutionProvider"])
            graph = onnx.load(file, load_external_data=False).graph
        except Exception as error:  # onnxruntime's errors share no base class.
            raise unreadable(file, error) from error
        inputs = self._session.get_inputs()
        if len(inputs) != 1 or inputs[0].type not in _INPUT_TYPES or len(inputs[0].shape) < 2:
            raise InputError(
                f"{file} takes {', '.join(f'{each.name} as {each.type}' for each in inputs)}. "
                "Export it with one input: a batch of normalised float images."
            )
        self._input = inputs[0]
        self._batch_size, *self._shape = (size if isinstance(size, int) else None for size in self._input.shape)
        self._is_channels_last = len(self._shape) == 3 and self._shape[2] in (1, 3) and self._shape[0] not in (1, 3)
        outputs = [each.name for each in self._session.get_outputs() if each.type in _INPUT_TYPES]
        if not outputs:
            raise InputError(f"{file} returns no scores. Export it so that it returns logits or probabilities.")
        self._output = "logits" if "logits" in outputs else outputs[0]
        self._ends_in_sigmoid = _last_operator(graph, self._output) == "Sigmoid"
        self._ends_in_softmax = _last_operator(graph, self._output) == "Softmax"
        shape = next(each.shape for each in self._session.get_outputs() if each.name == self._output)
        self.output_count = shape[1] if len(shape) > 1 and isinstance(shape[1], int) else None
        self.metadata = dict(self._session.get_modelmeta().custom_metadata_map)
        # The file's hash stands for its weights, so that an audit can tell two exports apart.
        self.register_buffer("digest", _digest(file, graph))

    @property
    def takes_pictures(self) -> bool:
        return len(self._shape) == 3

    @property
    def defaults(self) -> dict[str, Any]:
        """The input's shape, with the usual sizes where the file leaves them open."""
        sizes = self._sizes if self.takes_pictures else (None,) * 3
        return {"input_size": tuple(size or usual for size, usual in zip(sizes, (3, 224, 224), strict=True))}

    @property
    def settings(self) -> dict[str, Any]:
        """As much of the preprocessing as the graph fixes."""
        return self.defaults if self.takes_pictures and all(self._sizes) else {}

    @property
    def _sizes(self) -> tuple[int | None, ...]:
        return (self._shape[2], *self._shape[:2]) if self._is_channels_last else tuple(self._shape)

    def forward(self, inputs: Tensor) -> Tensor:
        batch = inputs.detach().cpu().to(_INPUT_TYPES[self._input.type])
        batch = batch.movedim(1, -1) if self._is_channels_last and batch.shape[-1] != self._shape[2] else batch
        output = torch.cat([self._run(part) for part in batch.split(self._batch_size or len(batch))]).to(inputs)
        if self._ends_in_softmax or _is_rounded_softmax(output):
            # In float16 or int8, probabilities do not quite add up to 1, and would pass for logits.
            return output / output.sum(1, keepdim=True).clamp_min(torch.finfo(output.dtype).tiny)
        # Calling torch's sigmoid shows the adapter that these are probabilities, as a torch module would.
        return output.logit(1e-7).sigmoid() if self._ends_in_sigmoid else output

    def _run(self, part: Tensor) -> Tensor:
        padded = F.pad(part, (0, 0) * (part.ndim - 1) + (0, (self._batch_size or len(part)) - len(part)))
        try:
            (output,) = self._session.run([self._output], {self._input.name: padded.contiguous().numpy()})
        except Exception as error:
            raise RuntimeError(f"it takes {tuple(self._input.shape)} ({first_line(error)})") from error
        return torch.from_numpy(output).reshape(len(padded), *output.shape[1:] if output.ndim > 1 else [-1])[
            : len(part)
        ]

    def __deepcopy__(self, _: Any) -> "OnnxModule":
        return self


def _is_rounded_softmax(output: Tensor) -> bool:
    return output.shape[1] > 1 and bool((output >= 0).all() and ((output.sum(1) - 1).abs() < 0.01).all())


def _digest(file: Path, graph: Any) -> Tensor:
    outside = {entry.value for each in graph.initializer for entry in each.external_data if entry.key == "location"}
    digest = hashlib.sha256()
    for part in (file, *(file.parent / name for name in sorted(outside))):
        with part.open("rb") as raw:
            digest.update(hashlib.file_digest(raw, "sha256").digest())
    return torch.tensor(list(digest.digest()), dtype=torch.uint8)


def _last_operator(graph: Any, output: str) -> str | None:
    # The nodes are sorted so that each comes after its inputs.
    for node in reversed(graph.node):
        if output in node.output and node.op_type not in _PASSING:
            return str(node.op_type)
        if output in node.output:
            output = node.input[0]
    return None
