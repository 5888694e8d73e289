"""A model's modules by name: which are its layers, which own each weight, and which makes the logits."""

import itertools
from collections import defaultdict

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from observatory.compat.torch import parameter_table, uncompiled
from observatory.memory.head import output_head
from observatory.probes.shards import local_part


class Layout:
    def __init__(self, model: nn.Module) -> None:
        modules = dict(uncompiled(model).named_modules())
        self.title = type(modules[""]).__name__
        # By their attributes, since a hand-written loop has a stand-in for its model, which shares those.
        self.names = {id(vars(module)): name for name, module in modules.items()}
        self._lists = {name for name, module in modules.items() if isinstance(module, nn.ModuleList | nn.Sequential)}
        self._never_called = {name for name, module in modules.items() if isinstance(module, nn.ModuleList)}
        self.owners: dict[int, list[str]] = defaultdict(list)  # by a weight's id. A tied weight has several.
        alike: dict[object, list[str]] = defaultdict(list)
        for name, module in modules.items():
            for _, weight in parameter_table(module).items():  # TorchScript's has no values()
                self.owners[id(weight)].append(name)
            if self.layer_of(name) == name and self.is_in_layer(name):
                elements = sum(weight.numel() for weight in module.parameters() if not is_lazy(weight))
                alike[_parent(name), type(module), elements].append(name)
        self.alike_layers = list(alike.values())
        self.vocabulary = getattr(output_head(model), "out_features", None)

    def layer_of(self, module: str) -> str:
        """The member of the outermost list of modules that holds this one. Outside all lists, the module itself."""
        parts = module.split(".")
        members = (".".join(parts[: end + 1]) for end in range(len(parts)) if ".".join(parts[:end]) in self._lists)
        return next(members, module)

    def is_in_layer(self, module: str) -> bool:
        return bool(module) and _parent(self.layer_of(module)) in self._lists

    def around(self, one: str, other: str) -> str:
        """The smallest module that calls both."""
        pairs = zip(one.split("."), other.split("."), strict=False)
        name = ".".join(part for part, _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))
        while name and name in self._never_called:
            name = _parent(name)
        return name


def is_checkpointed(model: nn.Module) -> bool:
    """By the flag of transformers and diffusers."""
    return any(getattr(module, "gradient_checkpointing", False) is True for module in model.modules())


def storage_of(tensor: torch.Tensor) -> torch.UntypedStorage | None:
    """None for a tensor whose memory cannot be told, such as a sparse one."""
    local = local_part(tensor)
    try:
        return storage if (storage := local.untyped_storage()).data_ptr() else None
    except RuntimeError:
        return None


def _parent(name: str) -> str:
    return name.rpartition(".")[0]
