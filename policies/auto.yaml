# A steady prefix of recent turns and a summary, with what this question needs recalled at the end.
algorithm: auto
