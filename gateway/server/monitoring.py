"""/metrics and /dashboard."""

from fastapi import APIRouter

router = APIRouter()
