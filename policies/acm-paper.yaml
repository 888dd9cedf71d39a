# ACM as published: a 120-token summary by BART, entities by spaCy. Needs the `neural` extra and en_core_web_sm.
extends: acm
threshold: 0.75
summary_tokens: 120
# The authors found 120 tokens enough for 20 turns. Older turns pass to the entity list.
summary_tokens_per_turn: 6
summariser:
  kind: transformers
  model: facebook/bart-large-cnn
entities:
  kind: spacy
  model: en_core_web_sm
# On a CPU, a summary that could not be prepared takes BART many seconds.
deadline: 2m
