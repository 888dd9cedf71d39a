"""Routes and policies, validated once at start."""
