"""Measures any OpenAI-compatible gateway from outside, by playing both its client and its provider."""

from pathlib import Path

GATEWAY_CONFIG = Path(__file__).with_name("config.yaml")
LITELLM_CONFIG = Path(__file__).with_name("litellm.yaml")
# The provider's address, which both of those files name.
PORT = 9100
DIRECT = f"http://127.0.0.1:{PORT}/v1"
KEY = "sk-yardstick"
