"""The fused backend: cuDNN's attention graphs, held to the backend contract by small guards."""
