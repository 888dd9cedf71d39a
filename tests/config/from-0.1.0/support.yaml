extends: auto
min_history: 2k
recent_tokens: 300
recall_tokens: 1k
deadline: 30s
pin:
  first: 2
  patterns: ["(?i)violin teacher is", '^IMPORTANT\b']
