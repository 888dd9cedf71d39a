"""Calls under /v1 that hold no conversation."""

from fastapi import APIRouter

router = APIRouter()
