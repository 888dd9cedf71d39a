"""GET /v1/models."""

from fastapi import APIRouter

router = APIRouter()
