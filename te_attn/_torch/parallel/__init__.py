"""Context parallelism: attention over sequences that are split among processes."""

from te_attn._torch.parallel.attend import attend_sharded, shard_count

__all__ = ["attend_sharded", "shard_count"]
