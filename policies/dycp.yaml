# DYCP on the light scorer: the spans of turns that are relevant to this question.
algorithm: dycp
tau: 0.6
theta: 1.0
min_history: 2000
