"""The plain way: transformers and forward hooks, with nothing from the library.

Prompts run in padded batches of similar length, and only the logits that are needed are computed.
Sites have the library's names, such as "L3H2@last", and "L3heads" and "L3neurons" are all of a
layer's. It knows the layers of GPT-2, GPT-NeoX and Llama.
"""

import math
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import cycle, islice
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, kl_div, normalize, softplus
from transformers import AutoModelForCausalLM, AutoTokenizer

ANSWER, FOIL = " are", " is"
SPACES = "Ġ▁"  # as tokenizers spell one
BATCH_SIZE, PAIRS_IN_A_STEP = 40, 8
_PATHS = {
    "heads": ("attn.c_proj", "attention.dense", "self_attn.o_proj"),
    "neurons": ("mlp.c_proj", "mlp.dense_4h_to_h", "mlp.down_proj"),
    "mlp": ("mlp",),
    "resid": ("",),
}

Texts = Sequence[tuple[str, str]]  # the clean and the corrupted prompt, of equally many tokens
Sites = Sequence[str]
Change = Callable[[Tensor], Tensor | None]


class Plain:
    """A model as transformers loads it, with frozen weights, so that no pass keeps a graph."""

    def __init__(self, source: str, **options: Any) -> None:
        self.tokenizer: Any = AutoTokenizer.from_pretrained(source)
        self.module: Any = AutoModelForCausalLM.from_pretrained(source, dtype="float32", **options)
        children = list(self.module.requires_grad_(False).base_model.children())
        self.layers = next(each for each in children if isinstance(each, nn.ModuleList))
        self.norm = next(each for each in children if "Norm" in type(each).__name__)
        self.unembedding = self.module.get_output_embeddings()
        self.n_heads = self.module.config.num_attention_heads
        self.answers = self.tokenizer.encode(ANSWER + FOIL, add_special_tokens=False)
        self.to_answer = self.unembedding.weight[self.answers].T @ torch.tensor([1.0, -1.0])
        self.parts = {
            (number, kind): part
            for number, layer in enumerate(self.layers)
            for path, part in layer.named_modules()
            for kind, paths in _PATHS.items()
            if path in paths
        }

    def each_layers(self, *kinds: str) -> list[str]:
        return [f"L{layer}{kind}" for kind in kinds for layer in range(len(self.layers))]

    def encode(self, texts: Iterable[str]) -> list[list[int]]:
        encoded = self.tokenizer(list(texts), add_special_tokens=False).input_ids
        return [[self.tokenizer.bos_token_id, *tokens] for tokens in encoded]

    def batch(self, pairs: Texts) -> tuple["Prompts", "Prompts"]:
        clean, corrupted = (Prompts(self, self.encode(side)) for side in zip(*pairs, strict=True))
        first = (clean.ids != corrupted.ids).int().argmax(dim=1)
        clean.at["first_difference"] = corrupted.at["first_difference"] = (clean.rows, first)
        return clean, corrupted

    def each(self, way: Callable[..., Iterable[Any]], pairs: Texts, *more: Any) -> list[Any]:
        """For each pair, its row of `way(clean, corrupted, *more)`."""
        order = sorted(range(len(pairs)), key=lambda n: len(pairs[n][0]))
        found: dict[int, Any] = {}
        for start in range(0, len(order), BATCH_SIZE):
            some = order[start : start + BATCH_SIZE]
            found.update(zip(some, way(*self.batch([pairs[n] for n in some]), *more), strict=True))
        return [found[n] for n in range(len(pairs))]

    def mean(self, way: Callable[..., Tensor], pairs: Texts, *more: Any) -> Tensor:
        return torch.stack(self.each(way, pairs, *more)).mean(dim=0)


class Prompts:
    """One batch. It is padded on the right, where a causal model needs no mask."""

    def __init__(self, model: Plain, tokens: list[list[int]]) -> None:
        self.model, self.tokens = model, tokens
        self.ids = nn.utils.rnn.pad_sequence(list(map(torch.tensor, tokens)), batch_first=True)
        self.rows, self.lengths = torch.arange(len(tokens)), torch.tensor(list(map(len, tokens)))
        self.at: dict[str, Any] = {"last": (self.rows, self.lengths - 1), "all": (...,)}

    def run(self, changes: Mapping[str, Change] = {}, **options: Any) -> Any:
        """A pass up to the unembedding, in which each site is replaced by any `change` of it."""
        with ExitStack() as hooks:
            for site, change in changes.items():
                hooks.enter_context(self._hook(site, change))
            return self.model.module.base_model(self.ids, use_cache=False, **options)

    def _hook(self, site: str, change: Change) -> Any:
        layer, head, kind, position = re.findall(r"L(\d+)(?:H(\d+)|(\w+))@(\w+)", site)[0]

        def part_of(whole: Tensor) -> Tensor:
            return whole.unflatten(-1, (self.model.n_heads, -1))[:, :, int(head)] if head else whole

        def visit(whole: Tensor) -> Tensor:
            if (new := change(part_of(whole)[self.at[position]])) is not None:
                whole = whole.clone()  # a backward pass may need it as it was
                part_of(whole)[self.at[position]] = new
            return whole

        module = self.model.parts[int(layer), kind or "heads"]
        if kind in ("mlp", "resid"):
            return module.register_forward_hook(lambda _, __, output: visit(output))
        return module.register_forward_pre_hook(lambda _, inputs: visit(inputs[0]))

    def last(self, changes: Mapping[str, Change] = {}) -> Tensor:
        return self.run(changes).last_hidden_state[self.at["last"]]

    def score(self, changes: Mapping[str, Change] = {}) -> Tensor:
        return self.last(changes) @ self.model.to_answer

    def read(self, sites: Iterable[str]) -> tuple[Tensor, dict[str, Tensor]]:
        """The score, and what the sites hold."""
        held: dict[str, Tensor] = {}
        return self.score({site: partial(held.__setitem__, site) for site in sites}), held

    def patched(self, values: Mapping[str, Any]) -> Tensor:
        return self.score({site: partial(lambda new, _: new, new) for site, new in values.items()})

    def mixed(self, values: Mapping[str, Tensor], shares: Iterable[Tensor]) -> Tensor:
        """The score with each site moved toward its value, by a share for each feature."""
        both = zip(values.items(), shares, strict=True)
        return self.score({site: partial(torch.lerp, end=to, weight=by) for (site, to), by in both})


# Looking. Each way takes a batch, and gives a row for each pair.


def logit_diff(clean: Prompts, _: Prompts) -> Tensor:
    return clean.score()


def prob_diff(clean: Prompts, _: Prompts) -> Tensor:
    answer, foil = clean.model.unembedding(clean.last()).softmax(-1)[:, clean.model.answers].T
    return answer - foil


def top_probabilities(clean: Prompts, _: Prompts) -> Tensor:
    return clean.model.unembedding(clean.last()).softmax(-1).topk(5).values


def activations(clean: Prompts, _: Prompts, sites: Sites) -> Tensor:
    return torch.stack(list(clean.read(sites)[1].values()), dim=1)


def both_activations(clean: Prompts, corrupted: Prompts, sites: Sites) -> Tensor:
    return torch.stack([activations(side, side, sites) for side in (clean, corrupted)], dim=1)


def lens(clean: Prompts, _: Prompts) -> Tensor:
    model = clean.model
    return model.norm(activations(clean, _, model.each_layers("resid@last"))) @ model.to_answer


def lens_at_each(clean: Prompts, _: Prompts) -> Tensor:
    model = clean.model
    layers = activations(clean, _, model.each_layers("resid@all"))[:, :, 1:].unbind(dim=1)
    return torch.stack([model.unembedding(model.norm(x)).softmax(-1).amax(-1) for x in layers], 1)


def direct_effects(clean: Prompts, _: Prompts) -> Tensor:
    model, norm = clean.model, clean.model.norm
    sites = [*model.each_layers("heads@last"), model.each_layers("resid@last")[-1]]
    *heads, final = clean.read(sites)[1].values()  # in the order of the pass
    direction = norm.weight * model.to_answer
    if isinstance(norm, nn.LayerNorm):
        direction, final = direction - direction.mean(), final - final.mean(-1, keepdim=True)
    effects = []
    for layer, outputs in enumerate(heads):
        projection = model.parts[layer, "heads"]
        weight = projection.weight.T if isinstance(projection, nn.Linear) else projection.weight
        effects.append((outputs * (weight @ direction)).unflatten(-1, (model.n_heads, -1)).sum(-1))
    return torch.cat(effects, dim=1) / final.square().mean(-1, keepdim=True).sqrt()


def pattern(clean: Prompts, _: Prompts, layer: int, head: int) -> Tensor:
    return clean.run(output_attentions=True).attentions[layer][:, head]


def attention(clean: Prompts, _: Prompts, layer: int, head: int) -> Tensor:
    return pattern(clean, _, layer, head)[clean.at["last"]][clean.at["first_difference"]]


def attention_of_all(clean: Prompts, _: Prompts) -> Tensor:
    (rows, query), (__, key) = clean.at["last"], clean.at["first_difference"]
    layers = clean.run(output_attentions=True).attentions
    return torch.cat([weights[rows, :, query, key] for weights in layers], dim=1)


def attention_to_previous(clean: Prompts, _: Prompts) -> Tensor:
    """Each head's mean over the tokens that come after one of the text's own."""
    layers = clean.run(output_attentions=True).attentions
    weights = torch.cat([each.diagonal(-1, 2, 3)[..., 1:] for each in layers], dim=1)
    counts = clean.lengths[:, None] - 2
    return (weights * (torch.arange(weights.shape[2]) < counts)[:, None]).sum(dim=2) / counts


def attention_by_word(clean: Prompts, _: Prompts, layer: int, head: int) -> list[Tensor]:
    weights = pattern(clean, _, layer, head)[clean.at["last"]]
    return [torch.cat([row[:1], _by_word(clean, n, row[1:])]) for n, row in enumerate(weights)]


def _by_word(prompts: Prompts, row: int, values: Tensor) -> Tensor:
    """Sums of the `values`, of which each token but the BOS has one."""
    tokens = prompts.model.tokenizer.convert_ids_to_tokens(prompts.tokens[row][2:])
    starts = torch.tensor([False, *(token[0] in SPACES for token in tokens)])
    return starts.cumsum(0).bincount(values)


def _bits(prompts: Prompts, spaces: Tensor | None = None) -> Sequence[Tensor]:
    """Each prompt's surprisals by token. With the tokens that start with `spaces`, each word takes
    the cost of the space after it, in place of the one before it.
    """
    lengths = prompts.lengths - 1 if spaces is None else prompts.lengths
    is_read = torch.arange(prompts.ids.shape[1]) < lengths[:, None]
    logits = prompts.model.unembedding(prompts.run().last_hidden_state[is_read])
    nats = cross_entropy(logits, prompts.ids.roll(-1, dims=1)[is_read], reduction="none")
    counts = lengths.tolist()
    if spaces is None:
        return (nats / math.log(2)).split(counts)
    ends = -(logits.softmax(-1) @ spaces).log()
    rows = zip(nats.split(counts), ends.split(counts), strict=True)
    return [(row[:-1] + end.diff()) / math.log(2) for row, end in rows]


def surprisal(clean: Prompts, _: Prompts) -> Tensor:
    return torch.stack([row.sum() for row in _bits(clean)])


def surprisal_by_word(clean: Prompts, _: Prompts, spaces: Tensor | None = None) -> list[Tensor]:
    return [_by_word(clean, n, row) for n, row in enumerate(_bits(clean, spaces))]


def prefers_clean(clean: Prompts, corrupted: Prompts) -> Tensor:
    return (surprisal(clean, clean) < surprisal(corrupted, corrupted)).float()


def divergence(clean: Prompts, _: Prompts, old: Plain) -> Tensor:
    index = torch.arange(clean.ids.shape[1])
    is_read = (index > 0) & (index < clean.lengths[:, None])
    was, now = (
        each.model.unembedding(each.run().last_hidden_state[is_read]).log_softmax(-1)
        for each in (Prompts(old, clean.tokens), clean)
    )
    nats = kl_div(now, was, log_target=True, reduction="none").sum(dim=1)
    return torch.stack([row.mean() for row in nats.split((clean.lengths - 1).tolist())])


def generate(clean: Prompts, _: Prompts, tokens: int) -> list[str]:
    mask = torch.arange(clean.ids.shape[1]).flip(0) < clean.lengths[:, None]  # padded on the left
    ids = torch.zeros_like(clean.ids).masked_scatter(
        mask, torch.cat([*map(torch.tensor, clean.tokens)])
    )
    model, end = clean.model, clean.model.tokenizer.eos_token_id
    options = {"max_new_tokens": tokens, "do_sample": False, "pad_token_id": end}
    whole = model.module.generate(ids, attention_mask=mask.long(), **options)
    return model.tokenizer.batch_decode(whole[:, ids.shape[1] :], skip_special_tokens=True)


# Intervening. Each group of sites is a run of its own, and a column of the result.


def patch(clean: Prompts, corrupted: Prompts, groups: Sequence[Sites], held: Sites = ()) -> Tensor:
    """`held` sites keep their unpatched values, which leaves only the paths that avoid them."""
    _, source = clean.read(site for group in groups for site in group)
    before, own = corrupted.read(held)
    after = [corrupted.patched(own | {site: source[site] for site in group}) for group in groups]
    return torch.stack(after, dim=1) - before[:, None]


def ablate(clean: Prompts, _: Prompts, groups: Sequence[Sites]) -> Tensor:
    after = [clean.patched(dict.fromkeys(group, 0)) for group in groups]
    return torch.stack(after, dim=1) - clean.score()[:, None]


def mediation(clean: Prompts, corrupted: Prompts, site: str, through: Sites) -> Tensor:
    (_, source), (before, own) = clean.read([site]), corrupted.read(through)
    holds = [{}, *({held: own[held]} for held in through)]
    return torch.stack([corrupted.patched(source | hold) - before for hold in holds], dim=1)


def random_vectors(clean: Prompts, corrupted: Prompts, site: str, draws: int) -> Tensor:
    (_, source), (before, own) = clean.read([site]), corrupted.read([site])
    distance = (source[site] - own[site]).norm(dim=-1, keepdim=True)
    moves = distance * normalize(torch.randn(draws, *own[site].shape), dim=-1)
    return torch.stack([corrupted.patched({site: own[site] + by}) - before for by in moves], dim=1)


def attribute(clean: Prompts, corrupted: Prompts, sites: Sites) -> Tensor:
    """An estimate for each feature of the sites."""
    _, source = clean.read(sites)
    shares = [torch.zeros_like(value, requires_grad=True) for value in source.values()]
    return torch.cat(torch.autograd.grad(corrupted.mixed(source, shares).sum(), shares), dim=1)


# Circuits of heads and MLPs. A mask is [layer, node], with 1 for each that is ablated.


def mask_outside(model: Plain, nodes: Collection[str]) -> Tensor:
    names = [*(f"H{head}" for head in range(model.n_heads)), "mlp"]
    layers = range(len(model.layers))
    return torch.tensor([[float(f"L{n}{name}" not in nodes) for name in names] for n in layers])


def _masked(clean: Prompts, values: Mapping[str, Tensor], mask: Tensor) -> Tensor:
    """`values` has each layer's heads, and then its MLP."""
    width = next(iter(values.values())).shape[-1] // clean.model.n_heads
    shares = [share for row in mask for share in (row[:-1].repeat_interleave(width), row[-1])]
    return clean.mixed(values, shares)


def _nodes(prompts: Prompts) -> tuple[Tensor, dict[str, Tensor]]:
    return prompts.read(prompts.model.each_layers("heads@all", "mlp@all"))


def circuit_scores(clean: Prompts, corrupted: Prompts, masks: Iterable[Tensor]) -> Tensor:
    """The intact score and that under each mask, less the empty circuit's.

    Both prompts end in the same token, so the empty circuit scores as the corrupted prompt does.
    """
    empty, values = _nodes(corrupted)
    scores = [clean.score(), *(_masked(clean, values, mask) for mask in masks)]
    return torch.stack(scores, dim=1) - empty[:, None]


def mean_ablated(clean: Prompts, corrupted: Prompts, masks: Iterable[Tensor]) -> Tensor:
    """The passes of a mean ablation of heads. The mean is the batch's, by token index."""
    heads = clean.model.each_layers("heads@all")
    (intact, one), (_, other) = clean.read(heads), corrupted.read(heads)
    means = {site: (one[site] + other[site]).mean(dim=0) / 2 for site in heads}
    width = means[heads[0]].shape[-1] // clean.model.n_heads
    left = [clean.mixed(means, mask[:, :-1].repeat_interleave(width, dim=1)) for mask in masks]
    return torch.stack([intact, *left], dim=1)


def _descend(
    model: Plain,
    pairs: Texts,
    steps: int,
    start: Tensor,
    prepare: Callable[..., Callable[..., Tensor]],
) -> Tensor:
    """Adam from `start`. `prepare` reads a batch once, and gives its loss as a function."""
    starts = range(0, len(pairs), PAIRS_IN_A_STEP)
    losses = [prepare(*model.batch(pairs[n : n + PAIRS_IN_A_STEP])) for n in starts]
    optimiser = torch.optim.Adam([start.requires_grad_()], lr=0.02)
    for loss in islice(cycle(losses), steps):
        optimiser.zero_grad()
        loss(start).backward()
        optimiser.step()
    return start.detach()


def learn_mask(model: Plain, pairs: Texts, steps: int) -> Tensor:
    def prepare(clean: Prompts, corrupted: Prompts) -> Callable[[Tensor], Tensor]:
        intact, (_, values) = clean.score(), _nodes(corrupted)
        return lambda odds: (_masked(clean, values, odds.sigmoid()) - intact).square().mean()

    return _descend(model, pairs, steps, 0 * mask_outside(model, ()), prepare)


def learn_direction(model: Plain, pairs: Texts, site: str, steps: int) -> Tensor:
    def prepare(clean: Prompts, corrupted: Prompts) -> Callable[[Tensor], Tensor]:
        both = Prompts(model, clean.tokens + corrupted.tokens)
        own = both.read([site])[1][site]
        other = own.roll(len(clean.rows), dims=0)
        signs = torch.tensor([1, -1]).repeat_interleave(len(clean.rows))

        def loss(vector: Tensor) -> Tensor:
            unit = normalize(vector, dim=0)
            return softplus(
                signs * both.patched({site: own + (other - own) @ unit @ unit.T})
            ).mean()

        return loss

    return _descend(model, pairs, steps, torch.randn(len(model.to_answer), 1), prepare)
