# `auto`, for questions asked in another language than what answers them. Needs the `neural` extra.
extends: auto
encoder:
  kind: sentence-transformers
  model: sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2
# On a CPU, a long history that has never been seen takes the encoder many seconds.
deadline: 1m
