"""An experts layer in any of its forms, and an FP64 reference to compare it with row by row."""

import contextlib
import functools
from dataclasses import dataclass, replace

import raggedmm
import torch
from harness import NAN, assert_same, placed, size_arguments
from torch.nn import functional

NAMES = ("x", "weights", "gate", "up", "down", "gate_bias", "up_bias", "down_bias")
TOLERANCES = {torch.bfloat16: 2**-6, torch.float16: 2**-9, torch.float32: 2**-17}


def gelu_tanh(pre):
    """PyTorch's adds 1 to a tanh, which leaves exactly zero where the true value is merely tiny."""
    return pre * torch.sigmoid((8 / torch.pi) ** 0.5 * (pre + 0.044715 * pre**3))


UNGATED = {
    "relu2": lambda pre: pre.relu().square(),
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": gelu_tanh,
}


def activate(name, gate, up, alpha=None, limit=None):
    if name in UNGATED:
        return UNGATED[name](gate)
    if name == "reglu2":
        return gate.relu().square() * up
    if name == "situ":
        alpha, limit = alpha or 4, limit or 25
        capped = up if limit == float("inf") else limit * torch.tanh(up / limit)
        return alpha * torch.tanh(gate / alpha) * torch.sigmoid(gate) * capped
    limit = limit or (7 if name in ("gpt_oss", "swiglustep") else None)
    if name == "swiglustep":
        gate = functional.silu(gate)
    if limit:
        # Not clamp, whose gradient at the limit itself depends on the version of PyTorch.
        gate = torch.where(gate > limit, limit, gate)
        up = torch.where(up.abs() > limit, limit * up.sign(), up)
    if name == "swiglustep":
        return gate * up
    if name == "gpt_oss":
        return gate * torch.sigmoid((alpha or 1.702) * gate) * (up + 1)
    if name == "swiglu":
        return functional.silu(gate) * up
    return (gelu_tanh if name == "geglu_tanh" else functional.gelu)(gate) * up


def assert_rows_close(actual, expected, tolerance, name="result"):
    """Each row is near its own reference, and exactly zero where that is."""
    assert actual.shape == expected.shape, name
    if expected.numel() == 0:
        return
    actual, expected = (
        each.detach().cpu().double().reshape(-1, each.shape[-1]) for each in (actual, expected)
    )
    sizes = expected.norm(dim=1)
    # A row's terms may cancel, the more so if it is short. So it may also err as a typical row may.
    typical = sizes[sizes > 0].mean() * max(0.5, 4 / expected.shape[1])
    allowed = torch.where(sizes > 0, tolerance * (sizes + typical), 0)
    errors = (actual - expected).norm(dim=1)
    wrong = (~(errors <= allowed)).nonzero().flatten().tolist()
    assert not wrong, (
        f"{name}: {len(wrong)} rows are wrong; row {wrong[0]} of size {sizes[wrong[0]]} by {errors[wrong[0]]}"
    )


def assert_same_results(actual, expected):
    assert actual.keys() == expected.keys()
    for name in expected:
        assert_same(actual[name], expected[name])


@dataclass(frozen=True)
class Layer:
    """A call to check. With `size_kind` it is one of grouped_mlp, on one row for each token."""

    tokens: int = 50
    top_k: int = 2
    experts: int = 5
    hidden: int = 72
    features: int = 88
    dtype: torch.dtype = torch.bfloat16
    activation: str = "swiglu"
    alpha: float | None = None
    limit: float | None = None
    order: str = "gate_first"  # or "two tensors"
    layout: str = "row"  # of the weights: one of harness.LAYOUTS
    x_layout: str = "row"
    is_list: bool = False
    is_callable: bool = False
    bias_dtype: torch.dtype | None = None
    weights_dtype: torch.dtype | None = torch.float32
    weight_on_input: bool = False
    routing: str = "some skipped"
    ids_dtype: torch.dtype = torch.int64
    size_kind: str | None = None
    tuning: raggedmm.Tuning | None = None

    def ids(self):
        shape = (self.tokens, 1 if self.size_kind else self.top_k)
        generator = torch.Generator().manual_seed(self.tokens)
        # Squaring makes the experts unequal, and some ids repeat within a token.
        ids = (torch.rand(shape, generator=generator).square() * self.experts).long()
        if self.routing == "one expert":
            ids.fill_(self.experts - 1)
        elif self.routing == "odd experts":
            ids = (ids | 1).clamp(max=self.experts - 1)
        elif self.routing.endswith("skipped"):
            # The last would be expert 1 if it were cut to 32 bits.
            strays = torch.tensor(
                [
                    -1,
                    self.experts,
                    self.experts + 9,
                    -(2**31),
                    2**32 + 1 if self.ids_dtype == torch.int64 else -2,
                ]
            )
            is_stray = torch.rand(shape, generator=generator) < (0.2 if self.routing == "some skipped" else 2)
            ids = torch.where(is_stray, strays[torch.randint(5, shape, generator=generator)], ids)
        if self.size_kind:
            ids = torch.where((ids < 0) | (ids >= self.experts), self.experts, ids).sort(0).values
        return ids

    def values(self):
        """In FP64, and so coarse that the pre-activations are exact: each falls on one side of a clamp."""
        values, grad = _drawn(replace(self, tuning=None))
        return {name: value.clone() for name, value in values.items()}, grad.clone()

    def draw(self):
        generator = torch.Generator().manual_seed(0)

        def coarse(*shape, scale=1.0):
            step = 2.0 ** round(torch.tensor(scale).log2().item()) / 8
            return (8 * torch.randn(shape, dtype=torch.float64, generator=generator)).round() * step

        ids, experts, hidden, features = self.ids(), self.experts, self.hidden, self.features
        is_skipped = (ids < 0) | (ids >= experts)
        values = {
            "x": coarse(self.tokens, hidden),
            "down": coarse(experts, hidden, features, scale=max(features, 1) ** -0.5),
        }
        values["x"][is_skipped.all(1)] = NAN
        if self.weights_dtype:
            weights = coarse(*ids.shape, scale=0.5)
            # A token's repeats of an id share a sign, or their rows would cancel, leaving their rounding.
            first_slot = ((ids[:, :, None] == ids[:, None]).cumsum(2) == 0).sum(2)
            values["weights"] = weights.copysign(weights.gather(1, first_slot)).masked_fill(is_skipped, NAN)
        for half in ("gate",) if self.activation in UNGATED else ("gate", "up"):
            values[half] = coarse(experts, features, hidden, scale=3 * max(hidden, 1) ** -0.5)
            if self.bias_dtype:
                values[f"{half}_bias"] = coarse(experts, features)
        if self.bias_dtype:
            values["down_bias"] = coarse(experts, hidden, scale=4)
        return values, coarse(self.tokens, hidden, scale=0.25)

    def tolerance(self):
        return TOLERANCES[self.dtype]

    def rounded(self, value):
        return value + (value.to(self.dtype).double() - value).detach()

    def update(self, values, name, rows, expert):
        """What an adapter adds to a projection."""
        return 0

    def reference(self, values):
        rounded = self.rounded

        def project(name, rows, expert):
            bias = values[f"{name}_bias"][expert] if self.bias_dtype else 0
            return rounded(rows @ values[name][expert].mT + bias + self.update(values, name, rows, expert))

        ids = self.ids()
        out = torch.zeros_like(values["x"])
        for expert in ids[(ids >= 0) & (ids < self.experts)].unique().tolist():
            token, slot = (ids == expert).nonzero(as_tuple=True)
            weights = values["weights"][token, slot, None] if self.weights_dtype else 1
            rows = rounded(weights * values["x"][token]) if self.weight_on_input else values["x"][token]
            up = project("up", rows, expert) if "up" in values else None
            activations = rounded(
                activate(self.activation, project("gate", rows, expert), up, self.alpha, self.limit)
            )
            out = out.index_add(
                0, token, project("down", activations, expert) * (1 if self.weight_on_input else weights)
            )
        return out

    def leaves(self, values, device):
        dtypes = {"weights": self.weights_dtype} | {name: self.bias_dtype for name in NAMES if "bias" in name}
        return {name: value.to(device, dtypes.get(name, self.dtype)) for name, value in values.items()}

    def arguments(self, leaves):
        """The function, and its keyword arguments."""

        def laid_out(tensor, layout):
            return tensor if layout == "row" else placed(tensor, tensor.dtype, tensor.device, layout)

        def stored(weights):
            return (
                [laid_out(each.clone(), self.layout) for each in weights]
                if self.is_list
                else laid_out(weights, self.layout)
            )

        def joined(gate, up, store):
            if gate is None or up is None:
                return None if gate is None else store(gate)
            if self.order == "two tensors":
                return store(gate), store(up)
            if self.order == "interleaved":
                return store(torch.stack((gate, up), 2).flatten(1, 2))
            return store(torch.cat((up, gate) if self.order == "up_first" else (gate, up), 1))

        keywords = {
            "x": laid_out(leaves["x"], self.x_layout),
            "gate_up": joined(leaves["gate"], leaves.get("up"), stored),
            "down": stored(leaves["down"]),
            "gate_up_bias": joined(leaves.get("gate_bias"), leaves.get("up_bias"), lambda bias: bias),
            "down_bias": leaves.get("down_bias"),
            "weight_on_input": self.weight_on_input,
            "tuning": self.tuning,
            **self._activation_keywords(),
        }
        ids, weights, device = self.ids(), leaves.get("weights"), leaves["x"].device
        if not self.size_kind:
            return raggedmm.moe_experts, keywords | {
                "topk_ids": ids.to(device, self.ids_dtype),
                "topk_weights": weights,
            }
        sizes = ids.flatten().bincount(minlength=self.experts + 1)[: self.experts].tolist()
        keywords |= size_arguments(sizes, self.size_kind, device)
        return raggedmm.grouped_mlp, keywords | {"row_weights": None if weights is None else weights[:, 0]}

    def _activation_keywords(self):
        if self.is_callable:
            return {
                "activation": lambda pre: activate(
                    self.activation, *pre.float().chunk(2, dim=1), self.alpha, self.limit
                )
            }
        order = "gate_first" if self.order == "two tensors" else self.order
        return {
            "activation": self.activation,
            "gate_up_order": order,
            "alpha": self.alpha,
            "limit": self.limit,
        }

    def run(self, device, wanted=NAMES):
        """The output, and the gradients that are wanted."""
        values, grad = self.values()

        def compute(leaves):
            function, keywords = self.arguments(leaves)
            poison_free_memory(device)
            return function(**keywords)

        with running_its_variant(self.tuning):
            return differentiate(
                compute, self.leaves(values, device), placed(grad, self.dtype, device, self.x_layout), wanted
            )

    def check(self, device, wanted=NAMES):
        values, grad = self.values()
        expected = differentiate(self.reference, values, grad, wanted)
        actual = self.run(device, wanted)
        for name in expected:
            assert_rows_close(actual[name], expected[name], self.tolerance(), name)
        return actual


@contextlib.contextmanager
def running_its_variant(tuning):
    """The layer passes over a variant that suits none of its products, which a test must not."""
    with raggedmm.record_launches() as launches:
        yield
    if tuning is not None and tuning.variant is not None:
        assert tuning.variant in [each.kernel for each in launches]


@functools.lru_cache(maxsize=1)
def _drawn(layer):
    """Drawing takes far longer than a GPU's run, and many tests run one layer in several ways."""
    return layer.draw()


def differentiate(function, inputs, grad, wanted):
    leaves = {name: value.detach().requires_grad_(name in wanted) for name, value in inputs.items()}
    out = function(leaves)
    results = {name: torch.zeros_like(leaf) for name, leaf in leaves.items() if name in wanted}
    if out.requires_grad:
        poison_free_memory(out.device)
        out.backward(grad)
    return {"out": out.detach()} | {
        name: zero if leaves[name].grad is None else leaves[name].grad for name, zero in results.items()
    }


def poison_free_memory(device):
    """The allocator hands these blocks out next, so whatever is read before it is written is NaN."""
    blocks = [torch.full((size,), NAN, dtype=torch.bfloat16, device=device) for size in [2**22, *[2**17] * 8]]
    del blocks
