"""What becomes of an image, a sound or a file in a request. Models here read only text."""

from typing import Any

_MEDIA = {
    **dict.fromkeys(("image", "image_url", "input_image", "computer_screenshot"), "an image"),
    **dict.fromkeys(("audio", "audio_url", "input_audio"), "audio"),
    **dict.fromkeys(("video", "video_url", "input_video"), "a video"),
    **dict.fromkeys(("file", "input_file", "document", "container_upload"), "a file"),
}
# Anthropic's documents may hold plain text.
_TEXT_SOURCES = ("text", "content")


def refuse_media(part: Any) -> Any:
    """A validator for a part of a message."""
    if what := _media_in(part):
        raise ValueError(f"this is {what}, and the server reads only text")
    return part


def note_media(content: Any) -> Any:
    """A validator for a tool's result. An agent cannot take a result back, so the model is told what was there."""
    if not isinstance(content, list):
        return content
    return list(map(_noted, content))


def _noted(part: Any) -> Any:
    if what := _media_in(part):
        return {
            "type": "text",
            "text": f"[The tool returned {what}, which you cannot perceive: you read only text.]",
        }
    if isinstance(part, dict) and isinstance(source := part.get("source"), dict):
        return {**part, "source": {**source, "content": note_media(source.get("content"))}}
    return part


def _media_in(part: Any) -> str | None:
    if not isinstance(part, dict):
        return None
    source = part.get("source")
    return (
        None
        if isinstance(source, dict) and source.get("type") in _TEXT_SOURCES
        else _MEDIA.get(str(part.get("type")))
    )
