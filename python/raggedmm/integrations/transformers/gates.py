"""Finds the keywords of moe_experts that compute the gate of an experts module of Transformers.

A model's name and config do not say what its gate computes, and a release or a user may change it. So a gate
is run once on symbols, and is fused only if the formula that comes out is one that the kernels have.
"""

import functools
import itertools
import math
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from raggedmm._bridge import torch_private


def prepare_for_compile() -> None:
    # As decorators these would import Dynamo along with raggedmm.
    torch.compiler.assume_constant_result(_known_gate)
    torch.compiler.assume_constant_result(_known_activation)


def ungated_keywords(experts: Any) -> dict[str, Any]:
    return {"activation": _activation_name(experts.act_fn) or experts.act_fn}


def gated_keywords(experts: Any) -> dict[str, Any]:
    """Only formulas are cached. Whatever a user can assign to is read again in each call."""
    apply_gate = experts._apply_gate
    unfused = {"activation": apply_gate}
    switches = [(name, getattr(experts, name, 0)) for name in _SWITCHES]
    switched_off = tuple([(name, value) for name, value in switches if value is None or value is False])
    gate = _known_gate(apply_gate.__func__, switched_off) if _is_method_of(experts, apply_gate) else None
    if gate is None:
        return unfused

    activation, order, alpha_attribute, limit_attribute = gate
    if activation == "act_fn":
        activation = _GATED_FORMS.get(_activation_name(experts.act_fn), "")
        if not activation or (activation == "reglu2" and limit_attribute):  # which takes no limit
            return unfused
    keywords: dict[str, Any] = {"activation": activation, "gate_up_order": order}
    for keyword, attribute in (("alpha", alpha_attribute), ("limit", limit_attribute)):
        if attribute:
            value = getattr(experts, attribute)
            if not (isinstance(value, (int, float)) and 0 < value < math.inf):
                return unfused
            keywords[keyword] = float(value)
    return keywords


def keywords_of_activation(act_fn: Any, is_gated: bool) -> dict[str, Any]:
    """For a module that has no `_apply_gate`. The activation is None if the kernels lack it."""
    name = _activation_name(act_fn)
    return {"activation": _GATED_FORMS.get(name) if is_gated else name or None}


def _activation_name(act_fn: Any) -> str:
    """One of "silu", "gelu", "gelu_tanh" and "relu2", or else empty."""
    if isinstance(act_fn, nn.Module):
        forward: Any = act_fn.forward
        if torch_private.has_hooks(act_fn) or not _is_method_of(act_fn, forward):
            return ""
        name = _known_activation(forward.__func__)
        return _activation_name(act_fn.act) if name == "act" else name
    if isinstance(act_fn, functools.partial):
        is_gelu = act_fn.func is functional.gelu and not act_fn.args
        return "gelu_tanh" if is_gelu and act_fn.keywords == {"approximate": "tanh"} else ""
    return "silu" if act_fn is functional.silu else "gelu" if act_fn is functional.gelu else ""


def _is_method_of(owner: object, method: object) -> bool:
    return isinstance(method, MethodType) and method.__self__ is owner


# A gate may branch on whether these are None or False, as that of the FP8 experts does.
_SWITCHES = ("swiglu_alpha", "limit", "gate_softcap", "limit_after_act")
_SwitchedOff = tuple[tuple[str, bool | None], ...]
_GATED_FORMS = {"silu": "swiglu", "gelu": "geglu", "gelu_tanh": "geglu_tanh", "relu2": "reglu2"}
# The activation, or "act_fn" to ask the module's; gate_up_order; the attributes that hold alpha and limit.
_Gate = tuple[str, str, str, str]


# Dynamo looks through functools.cache, so each cached function needs a plain one to mark as constant.
def _known_gate(apply_gate: Callable[..., Any], switched_off: _SwitchedOff) -> _Gate | None:
    return _match_gate(apply_gate, switched_off)


def _known_activation(forward: Callable[..., Any]) -> str:
    return _match_activation(forward)


@functools.cache
def _match_gate(apply_gate: Callable[..., Any], switched_off: _SwitchedOff) -> _Gate | None:
    """The order is the formula's. `is_concatenated` only describes it, and Transformers ignores it too."""
    formula, attributes = _trace(apply_gate, switched_off)
    names = ["", *attributes]
    orders = ("gate_first", "up_first", "interleaved")
    for gate in itertools.product(("act_fn", "swiglu", "gpt_oss"), orders, names, names):
        if bool(gate[2]) == (gate[0] == "gpt_oss") and formula == _gate_formula(*gate):
            # An attribute that was read and left no trace may have chosen a branch.
            return gate if attributes <= set(gate) else None
    return None


def _gate_formula(activation: str, order: str, alpha_attribute: str, limit_attribute: str) -> str:
    x, module = _Symbol("x"), _SymbolicModule()
    g, u = (x[..., ::2], x[..., 1::2]) if order == "interleaved" else x.chunk(2, dim=-1)
    if order == "up_first":
        g, u = u, g
    if limit_attribute:
        limit = getattr(module, limit_attribute)
        g, u = g.clamp(max=limit), u.clamp(-limit, limit)
    if activation == "gpt_oss":
        return repr(g * _applied("sigmoid", g * getattr(module, alpha_attribute)) * (u + 1))
    return repr((module.act_fn(g) if activation == "act_fn" else _applied("silu", g)) * u)


@functools.cache
def _match_activation(forward: Callable[..., Any]) -> str:
    """As `_activation_name`, or "act" for a module that only calls its attribute of that name."""
    formula, attributes = _trace(forward)
    return {
        ("silu(x)",): "silu",
        ("silu(x, inplace=self.inplace)", "inplace"): "silu",
        ("square(relu(x))",): "relu2",
        ("self.act(x)", "act"): "act",
    }.get((formula, *attributes), "")


def _trace(method: Callable[..., Any], switched_off: _SwitchedOff = ()) -> tuple[str, set[str]]:
    """The formula of `method(self, x)`, empty if it has none, and the attributes of `self` that it reads."""
    # A user's function is never traced: it may have side effects, or depend on state that no formula shows.
    home = method.__globals__.get("__name__", "") if isinstance(method, FunctionType) else ""
    if not home.startswith(("transformers.", "torch.nn.")):
        return "", set()
    module = _SymbolicModule()
    module.__dict__.update(switched_off)
    try:
        return repr(method(module, _Symbol("x"))), module.attributes_read
    except Exception:  # It did something that a symbol cannot, so it is none of the known formulas.
        return "", set()


class _SymbolicModule:
    def __init__(self) -> None:
        self.attributes_read: set[str] = set()

    def __getattr__(self, name: str) -> "_Symbol":
        self.attributes_read.add(name)
        return _Symbol(f"self.{name}")


class _Symbol:
    """A value that spells out how it was computed. It has only the operations that known gates use."""

    def __init__(self, formula: str) -> None:
        self._formula = formula

    def __repr__(self) -> str:
        return self._formula

    def __bool__(self) -> bool:
        raise TypeError("a formula cannot hold a branch")

    def __eq__(self, other: object) -> bool:
        raise TypeError("a formula cannot hold a comparison")

    def __neg__(self) -> "_Symbol":
        return _applied("neg", self)

    def __add__(self, other: float) -> "_Symbol":
        return _applied("add", self, float(other))

    def __mul__(self, other: "_Symbol") -> "_Symbol":
        return _applied("mul", *sorted((self, other), key=repr))

    def __getitem__(self, index: object) -> "_Symbol":
        return _applied("getitem", self, index)

    def __iter__(self) -> Any:
        raise TypeError("a symbol has no length")  # Python would otherwise call __getitem__ without end.

    def __call__(self, argument: "_Symbol") -> "_Symbol":
        return _applied(self._formula, argument)

    def chunk(self, chunks: int, dim: int) -> list["_Symbol"]:
        return [_applied("chunk", self, chunks, dim)[index] for index in range(chunks)]

    def clamp(self, min: "_Symbol | None" = None, max: "_Symbol | None" = None) -> "_Symbol":
        return _applied("clamp", self, min, max)

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> "_Symbol":
        # PyTorch passes on the default, inplace=False, whether or not the caller wrote it.
        options = [_Symbol(f"{key}={value!r}") for key, value in (kwargs or {}).items() if value is not False]
        return _applied(function.__name__, *args, *options)


def _applied(function: str, *arguments: object) -> _Symbol:
    return _Symbol(f"{function}({', '.join(map(repr, arguments))})")
