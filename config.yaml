defaults:
  policy: auto
models:
  "gpt-*":
    base_url: https://api.openai.com/v1
