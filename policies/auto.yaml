# Abridges old replies and tool results under their numbers, recalls what each question needs, and lets the model ask.
algorithm: auto
