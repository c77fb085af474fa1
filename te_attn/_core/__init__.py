"""Problems, operands, devices, rules and selection: plain data, with no framework."""
