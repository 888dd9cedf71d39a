# Works as it is: every route uses the key that the caller sends. `winnow check` shows what a name resolves to.
# An exact name comes before the first matching glob. docs/providers.md explains the routes.
defaults:
  policy: auto

models:
  # Built in. It needs no key, and says what it received.
  demo:
    provider: demo

  "gpt-*":
    base_url: &openai_url https://api.openai.com/v1
    exclude: gpt-oss*  # Open weights, which OpenAI does not host.
  "o1*": &openai {base_url: *openai_url}
  "o3*": *openai
  "o4*": *openai
  "chatgpt-*": *openai
  "chat-latest": *openai
  "ft:gpt-*": *openai
  "ft:o4-*": *openai
  "ft:*-002*": *openai
  "babbage-002": *openai
  "davinci-002": *openai
  "computer-use-*": *openai
  "daybreak-*": *openai
  "text-embedding-3-*": *openai
  "text-embedding-ada-*": *openai
  "omni-moderation-*": *openai
  "tts-1*": *openai
  "whisper-1": *openai
  "dall-e-*": *openai
  "sora-*": *openai

  "claude-*":
    provider: anthropic
  "gemini-*":
    provider: gemini
  "grok-*":
    base_url: https://api.x.ai/v1

  # Many hosts serve open weights under one name, so there the name says which: deepseek/deepseek-v4-pro.
  "deepseek/*":
    base_url: https://api.deepseek.com/v1
    upstream_model: "*"
  "mistral/*":
    provider: mistral
    upstream_model: "*"
  "groq/*":
    base_url: https://api.groq.com/openai/v1
    upstream_model: "*"
  "openrouter/*":
    base_url: https://openrouter.ai/api/v1
    upstream_model: "*"

  # ollama/llama3.2 is Ollama's llama3.2. Winnow asks the server for the window that the model is loaded with.
  "ollama/*":
    base_url: http://127.0.0.1:11434/v1
    upstream_model: "*"

  # "vllm/*":
  #   base_url: http://127.0.0.1:8000/v1
  #   upstream_model: "*"
  #
  # "azure/*":  # azure/NAME is the deployment NAME.
  #   provider: azure
  #   base_url: https://RESOURCE.openai.azure.com
  #   upstream_model: "*"
  #
  # "bedrock/*":  # Spends this machine's AWS credentials.
  #   provider: bedrock
  #   upstream_model: "*"
