"""The attention op: the plan cache, plans, autograd and torch.library."""
