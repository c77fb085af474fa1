"""Learns a relative bias under a document mask, with no tensor of all the scores.

Every token's target is the value three tokens back. The queries are zero, so only the bias can
find it.
"""

import torch
from torch.nn.attention.flex_attention import create_block_mask

import te_attn

TOKENS, HEADS, HEAD_SIZE, DISTANCES, LAG = 256, 2, 64, 16, 3


def main() -> None:
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    lengths = torch.tensor([100, 36, 120], device=device)
    document = torch.repeat_interleave(lengths)
    table = torch.zeros(HEADS, DISTANCES, device=device, requires_grad=True)

    def earlier_in_document(batch, head, q_index, kv_index):
        return (document[q_index] == document[kv_index]) & (kv_index <= q_index)

    def relative_bias(score, batch, head, q_index, kv_index):
        return score + table[head, (q_index - kv_index).clamp(0, DISTANCES - 1)]

    block_mask = create_block_mask(earlier_in_document, None, None, TOKENS, TOKENS, device)
    mask = te_attn.prepare_mask(block_mask)
    attention = te_attn.DotProductAttention(
        HEADS, HEAD_SIZE, qkv_format="bshd", attn_mask_type="arbitrary"
    )
    has_target = document == document.roll(LAG)

    optimizer = torch.optim.Adam([table], lr=0.5)
    for step in range(31):
        k, v = torch.randn(2, 1, TOKENS, HEADS, HEAD_SIZE, dtype=torch.bfloat16, device=device)
        out = attention(torch.zeros_like(k), k, v, mask, score_fn=relative_bias)
        loss = (out - v.roll(LAG, 1).flatten(2))[:, has_target].float().square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 10 == 0:
            print(f"step {step}: loss {loss.item():.4f}")
    print(
        f"on {attention.last_selection.backend}, the heads look back by", table.argmax(1).tolist()
    )


if __name__ == "__main__":
    main()
