"""Keeps track of which storages are on the pretend device, and holds each of torch's functions to CUDA's rules."""

import weakref

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode, redispatch_function
from torch.utils import _device
from torch.utils._python_dispatch import TorchDispatchMode

GPU, HOST = torch.device("cuda", 0), torch.device("cpu")
_on_gpu = weakref.WeakSet()
_make_wrapper = Tensor._make_wrapper_subclass

_ANSWERS = {"device": GPU, "is_cuda": True, "is_cpu": False}
_UNTOUCHED = {"device", "_parse_to", "__set__", "size", "dim", "numel", "item", "tolist", "result_type"}
# These take tensors from both sides, and their result lies with the first.
_ACROSS = {"copy_", "view_as", "expand_as", "reshape_as", "tensor_split", "__deepcopy__", "is_same_size"}
_ACROSS |= {"_has_compatible_shallow_copy_type", "is_set_to", "new_tensor"}
# Only elementwise operations take a host tensor without axes as a number. Here are the others that might meet one.
_STRICT = {"cat", "concat", "stack", "equal", "gather", "index_select", "bucketize", "searchsorted", "isin"}
_MATRIX_PRODUCTS = {"mm", "bmm", "mv", "dot", "matmul", "__matmul__", "addmm", "addmv", "baddbmm", "linear"}
_CONVERSIONS = {"tensor", "as_tensor", "asarray"}


def leaves(value):
    """The plain tensors among arguments or results, those inside torchao's tensors included."""
    if isinstance(value, Tensor):
        inner = type(value) not in (Tensor, nn.Parameter) and leaves(list(vars(value).values()))
        return inner or [value]
    if isinstance(value, dict):
        value = list(value.values())
    if not isinstance(value, list | tuple):
        return []
    return [leaf for each in value if not isinstance(each, int | float) for leaf in leaves(each)]


def on_gpu(value):
    """It must be called with torch's function modes off, as they are inside a handler."""
    return any(leaf.untyped_storage() in _on_gpu for leaf in leaves(value))


def _placed(value):
    _on_gpu.update(leaf.untyped_storage() for leaf in leaves(value) if not leaf.is_meta)
    return value


def _is_gpu(device):
    return isinstance(device, int) or torch.device(device).type == "cuda"


def make_wrapper(*args, device=None, **kwargs):
    """One of torchao's tensors is wherever those inside it are."""
    return _make_wrapper(*args, device=HOST if device and _is_gpu(device) else device, **kwargs)


class Generator(torch.Generator):
    def __new__(cls, device="cpu"):
        made = super().__new__(cls)
        made.of_gpu = _is_gpu(device)
        return made


class _Gradients(TorchDispatchMode):
    """Autograd's own operations pass no function mode, so their results are placed from here."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunction():
            result = func(*args, **(kwargs or {}))
            return _placed(result) if func is not torch.ops.aten.copy_.default and on_gpu(args) else result


class Placement(TorchFunctionMode):
    """Runs every function on the CPU, and works out on which side CUDA would have left its result."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name, kwargs = getattr(func, "__name__", ""), dict(kwargs or {})
        if name == "__get__":
            attribute = getattr(func.__self__, "__name__", None)
            if attribute == "grad" and not on_gpu(args):  # autograd leaves a gradient where its tensor is
                _on_gpu.difference_update(leaf.untyped_storage() for leaf in leaves(func(*args)))
            return _ANSWERS[attribute] if attribute in _ANSWERS and on_gpu(args) else func(*args)
        if not all(issubclass(kind, Tensor) for kind in types):
            return NotImplemented  # the object's own handler comes next, and is watched in its turn
        if name in _UNTOUCHED:
            return func(*args, **kwargs)
        if name in ("backward", "grad"):
            with self, _Gradients():
                return redispatch_function(func, types, args, kwargs)
        if name in ("to", "cpu", "cuda", "type_as"):
            return _move(name, *args, **kwargs)
        if name == "pin_memory":
            return args[0].clone()
        kwargs.pop("pin_memory", None)

        wanted = _wanted_device(func, name, args, kwargs)
        there = _is_gpu(wanted) if wanted is not None else _side_of_operands(name, args, kwargs)
        if (generator := kwargs.get("generator")) and getattr(generator, "of_gpu", False) != there:
            raise RuntimeError(f"{name} was given a generator of another device")
        if wanted is not None:
            kwargs["device"] = HOST if there else wanted
            if name in _CONVERSIONS and args and on_gpu(args[0]) != there:
                result = func(*args, **kwargs).clone()
                return _placed(result) if there else result
        if not there:
            return func(*args, **kwargs)
        if name in ("numpy", "__array__"):
            raise TypeError("can't convert cuda:0 device type tensor to numpy")
        if name in _MATRIX_PRODUCTS and not leaves(args)[0].is_floating_point():
            raise RuntimeError(f"CUDA has no {name} of integers")
        if name in ("mm", "bmm", "addmm") and (dtype := kwargs.pop("out_dtype", None)):  # the CPU lacks it
            if torch.is_grad_enabled() and any(each.requires_grad for each in args):
                raise RuntimeError(f"{name} with out_dtype has no derivative")
            args = [each.to(dtype) for each in args]
        return _placed(func(*args, **kwargs))


def _wanted_device(func, name, args, kwargs):
    """The device that a call names or implies, or None if its operands decide."""
    if kwargs.get("device") is not None or func not in _device._device_constructors():
        return kwargs.get("device")
    if "out" in kwargs or (name in _CONVERSIONS and args and isinstance(args[0], Tensor)):
        return None
    return _device.CURRENT_DEVICE or HOST  # as `with torch.device(...)` sets it


def _side_of_operands(name, args, kwargs):
    """Whether the result is on the GPU. Raises where CUDA would not mix the sides."""
    if name in _ACROSS:
        return on_gpu(args[0])
    operands = leaves(args) + leaves(kwargs)
    host = [each for each in operands if each.untyped_storage() not in _on_gpu and not each.is_meta]
    if not host or not on_gpu(operands):
        return on_gpu(operands)
    if name in ("__getitem__", "__setitem__"):
        there, indices = on_gpu(args[0]), [each for each in leaves(args[1]) if each.ndim]
        if on_gpu(indices) and not there:
            raise RuntimeError("indices on cuda:0 cannot index a tensor on the cpu")
        if not (indices and any(each.ndim and on_gpu(each) != there for each in leaves(args[2:]))):
            return there
    else:
        in_place = name.startswith("__i") or (name.endswith("_") and not name.endswith("__"))
        written = leaves(kwargs.get("out") if "out" in kwargs else args[:1] if in_place else ())
        if name not in _STRICT and not any(each.ndim for each in host) and all(map(on_gpu, written)):
            return True
    raise RuntimeError(f"{name} expected all tensors to be on the same device, but found cuda:0 and cpu")


def _move(name, tensor, *args, copy=False, memory_format=torch.preserve_format, **kwargs):
    if name in ("cpu", "cuda"):
        device, dtype = torch.device(name), None
    elif args and isinstance(args[0], Tensor):
        device, dtype = GPU if on_gpu(args[0]) else args[0].device, args[0].dtype
    else:
        device, dtype = torch._C._nn._parse_to(*args, **kwargs)[:2]
    there = on_gpu(tensor) if device is None else _is_gpu(device)
    crosses = there != on_gpu(tensor)
    moved = tensor.to(HOST if there else device, dtype, copy=copy or crosses, memory_format=memory_format)
    if not there:  # in a backward pass, `_Gradients` has taken the copy for one on the GPU
        _on_gpu.difference_update(leaf.untyped_storage() for leaf in leaves(moved))
    return _placed(moved) if there else moved
