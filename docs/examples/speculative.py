"""Speculative decoding: check a tree of guessed tokens in one step, and keep the accepted path.

The model is one random attention layer, and the guesses are random too. So few are accepted, but
the text is exactly what decoding one token at a time gives.
"""

import torch
from torch import Tensor

import te_attn

VOCABULARY, HEADS, HEAD_SIZE, LENGTH = 4, 4, 32, 48
PROMPT = [0, 3, 1, 2, 2]
# Node 0 is the last token of the text. It has two guesses, and each of those has two more.
PARENTS = [-1, 0, 0, 1, 1, 2, 2]


class Model(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens = torch.nn.Embedding(VOCABULARY, 3 * HEADS * HEAD_SIZE)
        self.positions = torch.nn.Embedding(2 * LENGTH, 3 * HEADS * HEAD_SIZE)
        self.attention = te_attn.DotProductAttention(HEADS, HEAD_SIZE, qkv_format="bshd")
        self.head = torch.nn.Linear(HEADS * HEAD_SIZE, VOCABULARY)

    def forward(self, tokens: list[int], positions: Tensor, **keywords: object) -> list[int]:
        """The token that follows each one."""
        qkv = self.tokens(torch.tensor(tokens)) + self.positions(positions)
        out = self.attention(*qkv.view(1, -1, 3, HEADS, HEAD_SIZE).unbind(2), **keywords)
        return self.head(out[0]).argmax(-1).tolist()


def ancestry() -> Tensor:
    """[nodes, nodes]: True where the second node is the first, or an ancestor of it."""
    visible = torch.eye(len(PARENTS), dtype=torch.bool)
    for node, parent in enumerate(PARENTS[1:], 1):
        visible[node] |= visible[parent]
    return visible


def accepted_path(guesses: list[int], following: list[int]) -> list[int]:
    path = [0]
    for node, parent in enumerate(PARENTS):
        if parent == path[-1] and guesses[node] == following[parent]:
            path.append(node)
    return path


@torch.no_grad()
def main() -> None:
    torch.manual_seed(0)
    model, visible = Model(), ancestry()
    cache = te_attn.InferenceParams(
        1, 2 * LENGTH, HEADS, HEAD_SIZE, torch.float32, is_paged=True, page_size=16, device="cpu"
    )
    cache.pre_step({"text": len(PROMPT)})
    text = [*PROMPT, model(PROMPT, torch.arange(len(PROMPT)), inference_params=cache)[-1]]

    steps = 0
    while len(text) < LENGTH:
        cached = cache.sequences["text"]
        guesses = [text[-1], *torch.randint(VOCABULARY, (len(PARENTS) - 1,)).tolist()]
        cache.pre_step({"text": len(guesses)})
        following = model(
            guesses,
            cached + visible.sum(1) - 1,  # a node's position follows from its depth
            inference_params=cache,
            attn_mask_type="arbitrary",
            attention_mask=~visible,
        )
        path = accepted_path(guesses, following)
        cache.truncate("text", cached, keep=[cached + node for node in path])
        text += [following[node] for node in path]
        steps += 1

    expected = model(text[:-1], torch.arange(len(text) - 1))[len(PROMPT) - 1 :]
    assert text[len(PROMPT) :] == expected
    print(f"{len(expected) - 1} tokens in {steps} steps match the full forward.")


if __name__ == "__main__":
    main()
