algorithm: dycp
budget: 1500
min_history: 1000
tau: 0.7
theta: 0.9
threshold: 0.5
summary_tokens: 200
summary_tokens_per_turn: 20
lexical: false
encoder: {kind: static}
summariser: {kind: extractive}
entities: {kind: patterns}
