"""Local servers that speak and enforce a provider's wire format."""
