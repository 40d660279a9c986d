"""Routing by its definition, and a whole block with a reference in FP64."""

from dataclasses import dataclass, field

import raggedmm
import torch
from harness import assert_same
from layer_harness import TOLERANCES, activate, assert_rows_close, differentiate, poison_free_memory
from torch.nn import functional

SCORES = {
    "softmax": lambda logits: logits.softmax(1),
    "sigmoid": torch.sigmoid,
    "sqrt_softplus": lambda logits: functional.softplus(logits).sqrt(),
}
DEEPSEEK = {"score": "sigmoid", "groups": 4, "top_groups": 2, "scale": 2.5}


def best(values, count):
    return values.sort(dim=-1, descending=True, stable=True).indices[..., :count]


def chosen_ids(logits, top_k, score="softmax", choice_bias=None, groups=1, top_groups=1, group_rank=2, **_):
    # PyTorch may give equal logits other last bits, where its vectors end.
    scores = SCORES[score](logits.double()).float().double()
    ranks = scores + (0 if choice_bias is None else choice_bias.double())
    members = ranks.unflatten(1, (groups, -1))
    kept = best(members.gather(2, best(members, group_rank)).sum(2), top_groups).sort(1).values
    allowed = torch.arange(logits.shape[1]).view(groups, -1)[kept].flatten(1)
    return allowed.gather(1, best(ranks.gather(1, allowed), top_k))


def weights_of(logits, ids, score="softmax", normalize=True, scale=1.0, **_):
    weights = SCORES[score](logits.double()).gather(1, ids.long())
    return scale * (weights / (weights.sum(1, keepdim=True) + 1e-20) if normalize else weights)


def check_routing(logits, top_k, device, **rule):
    on_device = {name: each.to(device) if torch.is_tensor(each) else each for name, each in rule.items()}
    poison_free_memory(device)
    routing = raggedmm.route(logits.to(device), top_k, **on_device)
    ids = chosen_ids(logits, top_k, **rule)
    assert [each.dtype for each in routing] == [torch.int32, torch.float32, torch.int32]
    assert_same(routing.ids, ids)
    assert_same(routing.counts, ids.flatten().bincount(minlength=logits.shape[1]))
    torch.testing.assert_close(
        routing.weights.cpu().double(), weights_of(logits, ids, **rule), rtol=1e-5, atol=1e-12, equal_nan=True
    )
    return routing


@dataclass(frozen=True)
class Block:
    tokens: int = 21
    experts: int = 8
    top_k: int = 3
    hidden: int = 96
    features: int = 64
    shared: int | None = 32
    has_gate: bool = True
    has_biases: bool = True
    dtype: torch.dtype = torch.bfloat16
    formats: tuple = (None, None)  # of the rows and of the weights
    keywords: dict = field(default_factory=dict)

    def values(self):
        generator = torch.Generator().manual_seed(0)
        experts, hidden = self.experts, self.hidden
        shapes = {
            "router": (experts, hidden),
            "gate_up": (experts, 2 * self.features, hidden),
            "down": (experts, hidden, self.features),
        }
        if self.shared is not None:
            shapes |= {"shared_gate_up": (2 * self.shared, hidden), "shared_down": (hidden, self.shared)}
            shapes |= {"shared_gate": (1, hidden)} if self.has_gate else {}
        shapes |= {"router_bias": (experts,), "choice_bias": (experts,)} if self.has_biases else {}
        values = {
            name: torch.randn(shape, generator=generator) * max(shape[-1], 1) ** -0.5
            for name, shape in shapes.items()
        }
        values["x"] = torch.randn(self.tokens, hidden, generator=generator)
        return {name: value.to(self.dtype) for name, value in values.items()}

    def arguments(self, device, values=None):
        own = {name: value.to(device) for name, value in (values or self.values()).items()}
        for name in own if self.formats[1] else ():
            if name.endswith(("gate_up", "down")):
                own[name] = raggedmm.quantize(own[name].detach(), self.formats[1]).prepare()
        if self.shared is not None:
            own["shared"] = own.pop("shared_gate_up"), own.pop("shared_down")
        return own | {"top_k": self.top_k, "activation_format": self.formats[0]} | self.keywords

    def reference(self, values, ids):
        """The output and the logits. The ids are given, as rounding may turn a near tie."""

        def mlp(rows, gate_up, down):
            return activate("swiglu", *(rows @ gate_up.mT).chunk(2, dim=-1)) @ down.mT

        x = values["x"]
        logits = x @ values["router"].mT + values.get("router_bias", 0)
        shares = torch.zeros_like(logits).scatter(1, ids.long(), weights_of(logits, ids, **self.keywords))
        out = (shares.mT[:, :, None] * mlp(x, values["gate_up"], values["down"])).sum(0)
        if self.shared is not None:
            gate = (x @ values["shared_gate"].mT).sigmoid() if self.has_gate else 1
            out = out + gate * mlp(x, values["shared_gate_up"], values["shared_down"])
        return out, logits

    def check(self, device):
        """The one call, the steps that training takes, and every gradient, some of it through the logits."""
        values = self.values()
        poison_free_memory(device)
        out, logits, routing = raggedmm.moe_block(**self.arguments(device), return_routing=True)
        rule = {name: each for name, each in self.keywords.items() if name not in ("logits_dtype", "tuning")}
        expected = raggedmm.route(
            logits, self.top_k, choice_bias=self.arguments(device).get("choice_bias"), **rule
        )
        for found, wanted in zip(routing, expected, strict=True):
            assert_same(found, wanted)
        assert_same(raggedmm.moe_block(**self.arguments(device)), out)

        def ours(leaves):
            own, own_logits, _ = raggedmm.moe_block(**self.arguments(device, leaves), return_routing=True)
            assert_same(own, out)
            assert_same(own_logits, logits)
            return torch.cat((own.double(), own_logits.double()), 1).cpu()

        grad = torch.randn(
            self.tokens, self.hidden + self.experts, generator=torch.Generator().manual_seed(1)
        )
        grad, wanted = grad.to(self.dtype).double(), values.keys() - {"choice_bias"}
        exact = {name: value.double() for name, value in values.items()}
        expected = differentiate(
            lambda leaves: torch.cat(self.reference(leaves, routing.ids.cpu()), 1), exact, grad, wanted
        )
        for name, found in differentiate(ours, values, grad, wanted).items():
            assert_rows_close(found, expected[name], 2 * TOLERANCES[self.dtype], name)

    def check_any_batch(self, device, sizes):
        """Returns the kernels that the last size took."""
        arguments = self.arguments(device)
        out, logits, routing = raggedmm.moe_block(**arguments, return_routing=True)
        for size in sizes:
            poison_free_memory(device)
            with raggedmm.record_launches() as launches:
                own, own_logits, own_routing = raggedmm.moe_block(
                    **arguments | {"x": arguments["x"][-size:]}, return_routing=True
                )
            for found, wanted in zip(
                (own_logits, *own_routing[:2], own), (logits, *routing[:2], out), strict=True
            ):
                assert_same(found, wanted[-size:])
            assert_same(own_routing.counts, own_routing.ids.flatten().bincount(minlength=self.experts))
        return [each.kernel for each in launches]
