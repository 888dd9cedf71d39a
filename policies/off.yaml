# No pruning.
algorithm: off
