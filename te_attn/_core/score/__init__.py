"""A traced score function as plain data, and its translation to C++."""
