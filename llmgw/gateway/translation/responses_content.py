"""Turns the content of a Responses message, or of a tool's output, into a chat's."""

import base64
import mimetypes
from pathlib import PurePosixPath

import msgspec

from llmgw.gateway.translation.responses_fields import (
    Json,
    invalid,
    read,
    type_of,
    unsupported,
    without_nulls,
)

_CIPHERTEXT = "gAAAAA"
"""How a Fernet token begins, which is what OpenAI encrypts to."""


class _Text(msgspec.Struct):
    """A part that is text."""

    text: str


class _Refusal(msgspec.Struct):
    """What the model said in place of an answer."""

    refusal: str


class _Encrypted(msgspec.Struct):
    """What Codex takes for OpenAI's ciphertext. From any other model, it is the text that the model wrote."""

    encrypted_content: str


class _Image(msgspec.Struct):
    """A part that is an image."""

    image_url: str | None = None
    detail: str | None = None


class _File(msgspec.Struct):
    """A part that is a file."""

    file_data: str | None = None
    filename: str | None = None


class _Audio(msgspec.Struct):
    """A part that is sound."""

    input_audio: dict[str, str] | None = None
    audio_url: str | None = None


class _Video(msgspec.Struct):
    """A part that is a video."""

    video_url: str


def chat_parts(content: str | list[Json], path: str) -> list[Json]:
    if isinstance(content, str):
        return [text_part(content)]
    return [_part(part, f"{path}[{index}]") for index, part in enumerate(content)]


def text_part(text: str) -> Json:
    return {"type": "text", "text": text}


def is_text(part: Json) -> bool:
    return bool(part["type"] == "text")


def text_of(parts: list[Json], separator: str = "\n") -> str:
    return separator.join(part["text"] for part in parts if is_text(part))


def _part(part: Json, path: str) -> Json:
    match type_of(part, path):
        case "input_text" | "output_text" | "text" | "summary_text" | "reasoning_text":
            return text_part(read(part, _Text, path).text)
        case "refusal":
            return text_part(read(part, _Refusal, path).refusal)
        case "encrypted_content":
            text = read(part, _Encrypted, path).encrypted_content
            if text.startswith(_CIPHERTEXT):
                raise unsupported(path, "only OpenAI can read this part; start a new conversation")
            return text_part(text)
        case "input_image":
            return _image(read(part, _Image, path), path)
        case "input_file":
            return _file(read(part, _File, path), path)
        case "input_audio":
            return _audio(read(part, _Audio, path), path)
        case "input_video":
            return {"type": "video_url", "video_url": {"url": read(part, _Video, path).video_url}}
        case kind:
            problem = f"this model takes no `{kind}` part; use `input_text`, `input_image` or `input_file`"
            raise unsupported(f"{path}.type", problem)


def _image(image: _Image, path: str) -> Json:
    if not image.image_url:
        raise unsupported(f"{path}.image_url", "the gateway stores no files; send the image as a data: URL")
    # A chat has no `original`.
    detail = "high" if image.detail == "original" else image.detail
    return {"type": "image_url", "image_url": without_nulls(url=image.image_url, detail=detail)}


def _audio(audio: _Audio, path: str) -> Json:
    if audio.input_audio:
        return {"type": "input_audio", "input_audio": audio.input_audio}
    header, _, data = (audio.audio_url or "").partition(";base64,")
    if not header.startswith("data:audio/") or not data:
        raise unsupported(f"{path}.audio_url", "send the sound itself, as a data: URL in base64")
    subtype = header.removeprefix("data:audio/").removeprefix("x-")
    return {
        "type": "input_audio",
        "input_audio": {"data": data, "format": "mp3" if subtype == "mpeg" else subtype},
    }


def _file(file: _File, path: str) -> Json:
    """Every model reads a text file. A PDF goes as a chat's file, which a backend takes or refuses."""
    path += ".file_data"
    if file.file_data is None:
        raise unsupported(
            path, "the gateway neither stores nor fetches files; send the file itself, in base64"
        )
    media_type = mimetypes.types_map.get(PurePosixPath(file.filename or "").suffix.lower(), "")
    encoded = file.file_data
    if encoded.startswith("data:"):
        header, _, encoded = encoded.partition(",")
        media_type = header.removeprefix("data:").partition(";")[0]
    url = f"data:{media_type};base64,{encoded}"
    if media_type.startswith("image/"):
        return {"type": "image_url", "image_url": {"url": url}}
    if media_type == "application/pdf":
        return {"type": "file", "file": without_nulls(file_data=url, filename=file.filename)}
    try:
        text = base64.b64decode("".join(encoded.split()), validate=True).decode()
    except ValueError:
        raise invalid(path, "expected an image, a PDF or UTF-8 text, in base64") from None
    return text_part(f"{file.filename}:\n{text}" if file.filename else text)
