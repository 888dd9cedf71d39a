# DYCP on the light scorer: the spans of turns that are relevant to this question.
algorithm: dycp
# Tuned for this scorer, whose z-scores have a longer tail than a bi-encoder's. The paper uses 0.6.
tau: 0.65
theta: 1.0
min_history: 2000
