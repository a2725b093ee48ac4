"""Stands in for TensorRT and its GPU: the calls that versions 10 and 11 share, computed by ONNX Runtime.

As the real one does, it knows buffers only by their addresses, and fails by returning nothing.
"""

import ctypes
import enum
import sys
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from types import SimpleNamespace

import numpy as np
import onnx
import torch

from sb.benchmarks.inference import measuring
from sb.benchmarks.inference.onnx_files import import_onnxruntime

DataType = enum.Enum("DataType", {"FLOAT": np.float32, "HALF": np.float16, "INT64": np.int64})
ELEMENTS = {
    "tensor(float)": DataType.FLOAT,
    "tensor(float16)": DataType.HALF,
    "tensor(int64)": DataType.INT64,
}
TensorIOMode = enum.Enum("TensorIOMode", "INPUT OUTPUT")
BuilderFlag = enum.Enum("BuilderFlag", "TF32")  # Version 11 has no FP16 and no INT8.
CreationFlag = enum.IntEnum("CreationFlag", {"STRONGLY_TYPED": 1})


class ILogger:
    Severity = enum.IntEnum("Severity", "INTERNAL_ERROR ERROR WARNING INFO VERBOSE", start=0)


class Engine:
    def __init__(self, model):
        ort = import_onnxruntime()
        options = ort.SessionOptions()
        options.intra_op_num_threads = 1
        # Fused, its products of bytes would saturate on some CPUs.
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        self.session = ort.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
        self.inputs = {node.name: node for node in self.session.get_inputs()}
        self.outputs = {node.name: node for node in self.session.get_outputs()}
        self.tensors, self.addresses = self.inputs | self.outputs, {}
        self.num_io_tensors = len(self.tensors)

    def get_tensor_name(self, index):
        return list(self.tensors)[index]

    def get_tensor_mode(self, name):
        return TensorIOMode.INPUT if name in self.inputs else TensorIOMode.OUTPUT

    def get_tensor_shape(self, name):
        return self.tensors[name].shape

    def get_tensor_dtype(self, name):
        return ELEMENTS[self.tensors[name].type]

    def create_execution_context(self):
        return SimpleNamespace(set_tensor_address=self._set_address, execute_async_v3=self._execute)

    def _set_address(self, name, address):
        self.addresses[name] = address
        return True

    def _buffer(self, name):
        shape, dtype = self.get_tensor_shape(name), np.dtype(self.get_tensor_dtype(name).value)
        memory = (ctypes.c_char * int(np.prod(shape) * dtype.itemsize)).from_address(self.addresses[name])
        return np.frombuffer(memory, dtype).reshape(shape)

    def _execute(self, stream_handle):
        if self.addresses.keys() != self.tensors.keys():
            return False
        results = self.session.run(None, {name: self._buffer(name) for name in self.inputs})
        for name, result in zip(self.outputs, results, strict=True):
            self._buffer(name)[...] = result
        return True


def stand_in(monkeypatch, build_error=None):
    """Returns a list that gains each build's network and builder flags."""
    builds = []

    def builder(logger):
        def config():
            flags = {BuilderFlag.TF32}
            return SimpleNamespace(flags=flags, clear_flag=flags.discard)

        def build(network, config):
            builds.append(SimpleNamespace(**vars(network), flags=config.flags))
            return logger.log(ILogger.Severity.ERROR, build_error) if build_error else network.model

        return SimpleNamespace(
            create_network=lambda flags: SimpleNamespace(strongly_typed=bool(flags & 2)),
            create_builder_config=config,
            build_serialized_network=build,
        )

    def parser(network, _):
        def parse_from_file(path):
            network.model = onnx.load(path)
            return True

        return SimpleNamespace(parse_from_file=parse_from_file)

    module = module_from_spec(ModuleSpec("tensorrt", None))
    vars(module).update(
        __version__="11.0",
        ILogger=ILogger,
        Builder=builder,
        BuilderFlag=BuilderFlag,
        NetworkDefinitionCreationFlag=CreationFlag,
        OnnxParser=parser,
        Runtime=lambda _: SimpleNamespace(deserialize_cuda_engine=Engine),
        TensorIOMode=TensorIOMode,
        init_libnvinfer_plugins=lambda logger, namespace: True,
    )
    stream = SimpleNamespace(cuda_stream=1, wait_stream=lambda other: None)
    monkeypatch.setitem(sys.modules, "tensorrt", module)
    monkeypatch.setattr(measuring, "describe", lambda _: {"kind": "cuda"})
    monkeypatch.setattr(torch.cuda, "Stream", type("Stream", (), {"__new__": lambda _: stream}))
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: stream)
    return builds
