"""Gets and sets a module's state under DCP's customary names, which omit wrappers such as DDP."""

import inspect
from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parameter import is_lazy

from elasticd.trainer import torch_private
from elasticd.trainer.checkpoint.errors import CheckpointError


class ModuleState:
    """Does what DCP's `get_model_state_dict` and `set_model_state_dict` do.

    Those take longer than a small snapshot, and refuse keys that a module's hooks add.
    """

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._fqns: dict[str, str] = {}  # DCP's name for each of the module's own keys
        accepted = inspect.signature(module.state_dict).parameters.values()
        keeps_vars = any(p.name == "keep_vars" or p.kind is p.VAR_KEYWORD for p in accepted)
        self._state_dict_kwargs: dict[str, Any] = {"keep_vars": True} if keeps_vars else {}

    def get_state(self) -> dict[str, Any]:
        return self._with_fqns(self._module.state_dict(**self._state_dict_kwargs))

    def set_state(self, state: dict[str, Any], keep_dtypes: bool) -> None:
        self._resize_buffers(state, keep_dtypes)
        own = self._module.state_dict(**self._state_dict_kwargs)
        live = self._with_fqns(own)
        own_keys = {name: key for key, name in self._fqns.items()}
        prefix = _wrapper_prefix(self._module)
        given = OrderedDict((own_keys.get(name, prefix + name), state[name]) for name in state)
        vars(given).update(getattr(own, "__dict__", {}))  # the versions of the submodules' formats
        try:
            with torch_private.Unplanned():
                self._module.load_state_dict(given)
        except RuntimeError as error:
            if type(error) is not RuntimeError:  # a device's error, which a restart may cure
                raise
            raise CheckpointError(_describe_mismatch(state, live) or str(error).strip()) from error

    def named_parameters(self) -> dict[str, torch.Tensor]:
        return {
            prefix + name: parameter
            for prefix, module in _submodules(self._module)
            for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False)
        }

    def buffer_owners(self) -> dict[str, tuple[nn.Module, str]]:
        """Returns each buffer's module and attribute, also for buffers that are now None."""
        return {
            prefix + name: (module, name)
            for prefix, module in _submodules(self._module)
            for name in torch_private.buffer_names(module)
        }

    def _with_fqns(self, own: dict[str, Any]) -> dict[str, Any]:
        if self._fqns.keys() != own.keys():
            self._fqns = {key: _strip_wrappers(self._module, key) for key in own}
        return {self._fqns[key]: value for key, value in own.items()}

    def _resize_buffers(self, state: dict[str, Any], keep_dtypes: bool) -> None:
        """Gives each buffer its saved shape, since a forward pass may assign one of any shape."""
        for key, (module, name) in self.buffer_owners().items():
            saved, live = state.get(key), getattr(module, name)
            if not isinstance(saved, torch.Tensor) or saved is live or is_lazy(live):
                continue
            if live is None:
                setattr(module, name, saved)
            elif live.shape != saved.shape or (keep_dtypes and live.dtype != saved.dtype):
                setattr(module, name, saved.to(live.device))


def _describe_mismatch(saved: dict[str, Any], live: dict[str, Any]) -> str | None:
    lacking = {"checkpoint": live.keys() - saved.keys(), "model": saved.keys() - live.keys()}
    for where, keys in lacking.items():
        if keys:
            more = f" and {len(keys) - 1} more" if len(keys) > 1 else ""
            return f"the {where} lacks {min(keys)}{more}"
    for key, value in live.items():
        if isinstance(value, nn.Parameter) and value.shape != (shape := saved[key].shape):
            return f"{key} was saved with shape {list(shape)}, not {list(value.shape)}"
    return None


def _submodules(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    if isinstance(module, FSDPModule):
        module.reshard()  # while gathered, it shows other parameters than the optimizer holds
    yield prefix, module
    for name, child in torch_private.children(module):
        yield from _submodules(
            child, prefix if _is_wrapper_child(module, name) else f"{prefix}{name}."
        )


def _wrapper_prefix(module: nn.Module) -> str:
    for name, child in module.named_children():
        if _is_wrapper_child(module, name):
            return f"{name}.{_wrapper_prefix(child)}"
    return ""


def _strip_wrappers(module: object, key: str) -> str:
    words = []
    for word in key.split("."):
        words += [] if _is_wrapper_child(module, word) else [word]
        module = getattr(module, word, None)
    return ".".join(words)


def _is_wrapper_child(module: object, child: str) -> bool:
    is_ddp = isinstance(module, DistributedDataParallel)
    return child in torch_private.WRAPPER_ATTRIBUTES or (is_ddp and child == "module")
