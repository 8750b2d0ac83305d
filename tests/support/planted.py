"""A known-answer model: a narrow Gemma-3 with 27b's layers and heads, and a circuit written into
its weights.

It is a test double. What is measured on it checks the suite, and is no result about any language
model.

Each toy sentence has one cue word, whose embedding holds a number: positive for "verb", negative
for "noun". Movers copy it to the quoted word, a reader copies it from there to the last token, and
bypass heads take it to the last token directly. The weights of all three are their shares of the
cue that arrives.
"""

import re
from dataclasses import dataclass, field
from pathlib import Path

import torch
from transformers import Gemma3ForCausalLM

from benchmarks.random_gemma import gemma_config, word_tokenizer
from gps_metrics import Head
from gps_metrics.garden_path.stimuli import load_stimuli

STIMULI = Path(__file__).with_name("toy_stimuli")

# "the" is no cue, and without one the model leans toward "noun": it misreads "The old man the
# boat."
GARDEN_PATH_CUES = {" human": 1.0, " many": 1.05, " some": 0.95, " several": 1.0}
OTHER_CUES = {
    " often": 0.7,
    " always": 0.72,
    " rarely": 0.68,
    "They": 0.8,
    "We": 0.8,
    "My": -0.8,
    "Our": -0.8,
}
OTHER_CUES |= {" They": 0.8, " We": 0.8, " My": -0.8, " Our": -0.8}
OTHER_CUES |= {" rowed": -0.6, " shaped": -0.6, " steered": -0.62, " closed": -0.58, " left": -0.6}

THE_FOUR = {Head(23, 18): 0.14, Head(29, 25): 0.12, Head(29, 18): 0.11, Head(29, 30): 0.10}
WEAK = {
    Head(layer, head): 0.025
    for layer, head in [(22, 3), (24, 9), (25, 0), (26, 14), (27, 27), (28, 6)]
}
BYPASS = {Head(22, 20): 0.10, Head(24, 4): 0.10, Head(26, 30): 0.09, Head(28, 12): 0.09}
READER = Head(45, 7)
# With a straight line from cue to answer, ablating to the mean would move garden paths and twins
# alike (F15b).
BEND, LEAN, LOGITS = 0.1, -0.1, 5.0

# What each dimension of the residual stream holds.
ONE, IS_BOS, IS_CUE, IS_GARDEN_PATH_CUE, IS_AMBIGUOUS, IS_QUOTED, IS_LAST, CUE, MOVED, ANSWER = (
    range(10)
)
# The two head dimensions that rope turns least.
RESTING, LOOKING = 2, 3
WIDTH, HEAD_WIDTH = 32, 8


def logit_difference(cue):
    """The model's answer, given how much cue reaches the last token."""
    return LOGITS * (LEAN + cue + BEND * cue**2)


def toy_tokenizer():
    words = {word for path in STIMULI.iterdir() for word in re.findall(r"\w+", path.read_text())}
    return word_tokenizer([*words, *(f" {word}" for word in words), './ ""\n'])


@dataclass
class Circuit:
    movers: dict = field(default_factory=lambda: THE_FOUR | WEAK)
    bypass: dict = field(default_factory=lambda: BYPASS)
    # Movers that are blind to the cues of clear sentences and twins.
    garden_path_movers: dict = field(default_factory=dict)
    # The share of the cue that goes backward to the ambiguous word, which takes a mask that is not
    # causal.
    leak: float = 0
    lean: float = LEAN
    # With every four layers made one, for claims that name no layer of 27b. It runs much faster.
    is_short: bool = False

    def layer_of(self, head):
        return head.layer // 4 if self.is_short else head.layer

    def save(self, folder):
        stimuli, tokenizer = load_stimuli(STIMULI), toy_tokenizer()
        quoted = {row.word for row in [*stimuli.items, *stimuli.controls]}
        with torch.no_grad():
            module = self._blank(len(tokenizer))
            self._plant(module, tokenizer.get_vocab(), quoted)
        module.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        return folder

    def _blank(self, vocabulary):
        """Faint noise in every weight.

        Under so large an epsilon, a norm with weight 255 is nearly the identity.
        """
        narrow = {
            "hidden_size": WIDTH,
            "head_dim": HEAD_WIDTH,
            "intermediate_size": 4,
            "query_pre_attn_scalar": 1,
        }
        linear = {
            "rms_norm_eps": 256.0**2,
            "initializer_range": 0.002,
            "tie_word_embeddings": False,
        }
        torch.manual_seed(0)
        leaky = {"use_bidirectional_attention": bool(self.leak)}
        short = {"num_hidden_layers": 16} if self.is_short else {}
        module = Gemma3ForCausalLM(
            gemma_config("27b", vocab_size=vocabulary, **narrow | linear | leaky | short)
        )
        for name, weight in module.named_parameters():
            if "norm" in name:
                weight.fill_(255)
        return module

    def _plant(self, module, vocabulary, quoted):
        features = [(token, ONE, 1) for token in vocabulary] + [
            ("<bos>", IS_BOS, 1),
            (" is", IS_LAST, 1),
        ]
        features += [(word, IS_QUOTED, 1) for word in quoted]  # only there has it no leading space
        features += [(f" {word}", IS_AMBIGUOUS, 1) for word in quoted]
        features += [(word, IS_GARDEN_PATH_CUE, 1) for word in GARDEN_PATH_CUES]
        for word, cue in (GARDEN_PATH_CUES | OTHER_CUES).items():
            features += [(word, IS_CUE, 1), (word, CUE, cue)]
        embedding = module.model.embed_tokens.weight
        embedding[:, : ANSWER + 1] = 0
        for token, dimension, value in features:
            embedding[vocabulary[token], dimension] = (
                value / WIDTH**0.5
            )  # Gemma scales embeddings up

        for heads, route in [
            (self.movers, (IS_QUOTED, IS_CUE, CUE, MOVED)),
            (self.garden_path_movers, (IS_QUOTED, IS_GARDEN_PATH_CUE, CUE, MOVED)),
            (self.bypass, (IS_LAST, IS_CUE, CUE, ANSWER)),
            ({READER: 1}, (IS_LAST, IS_QUOTED, MOVED, ANSWER)),
            ({Head(5, 0): self.leak}, (IS_AMBIGUOUS, IS_CUE, CUE, MOVED)),
            ({Head(50, 0): 1}, (IS_LAST, IS_AMBIGUOUS, MOVED, ANSWER)),
        ]:
            for head, weight in heads.items():
                attention = module.model.layers[self.layer_of(head)].self_attn
                _plant_head(attention, head.head, weight, *route)

        # GELU is the identity far above 0, so these units give (16 + x) * x, 16 * x and 16.
        mlp = module.model.layers[-1].mlp
        mlp.gate_proj.weight[:3], mlp.up_proj.weight[:3] = 0, 0
        mlp.gate_proj.weight[:3, ONE], mlp.gate_proj.weight[0, ANSWER] = 16, 1
        mlp.up_proj.weight[:2, ANSWER], mlp.up_proj.weight[2, ONE] = 1, 1
        mlp.down_proj.weight[:, :3] = 0
        mlp.down_proj.weight[ANSWER, :3] = torch.tensor([BEND, -BEND, self.lean / 16])
        module.lm_head.weight[vocabulary[" verb"], ANSWER] = LOGITS / 2
        module.lm_head.weight[vocabulary[" noun"], ANSWER] = -LOGITS / 2


def _plant_head(attention, head, weight, query, key, source, target):
    """From `query` tokens it looks at the `key` token, and else rests on BOS.

    It copies `source` to `target`.
    """
    own, shared = head * HEAD_WIDTH, head // attention.num_key_value_groups * HEAD_WIDTH
    attention.q_proj.weight[own + RESTING, ONE] = 1
    attention.k_proj.weight[shared + RESTING, IS_BOS] = 12
    attention.q_proj.weight[own + LOOKING, query] = 1
    attention.k_proj.weight[shared + LOOKING, key] = 20
    attention.v_proj.weight[shared] = 0
    attention.v_proj.weight[shared, source] = 1
    attention.o_proj.weight[target, own] = weight
