# DYCP as published: a bi-encoder's scores alone, and KadaneDial. Needs the `neural` extra.
algorithm: dycp
tau: 0.6
theta: 1.0
lexical: false
# The paper prunes every request.
min_history: 1
encoder:
  kind: sentence-transformers
  model: intfloat/e5-small-v2
  query_prefix: "query: "
  passage_prefix: "passage: "
# On a CPU, a long history that has never been seen takes the encoder many seconds.
deadline: 2m
