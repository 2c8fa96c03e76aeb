"""read_media_file."""

import base64
import os
from typing import Any
from urllib.parse import quote

from mcp_types import AudioContent, BlobResourceContents, CallToolResult, EmbeddedResource, ImageContent

from safemcp import Call, ToolError
from safemcp_filesystem._locating import locate

MAX_MEDIA_BYTES = 32 << 20
_MEDIA_TYPES = {
    **{f".{name}": f"image/{name}" for name in ("png", "jpeg", "gif", "webp", "bmp")},
    **{f".{name}": f"audio/{name}" for name in ("wav", "ogg", "flac")},
    ".jpg": "image/jpeg",
    ".svg": "image/svg+xml",
    ".mp3": "audio/mpeg",
}
MEDIA_SCHEMA: dict[str, Any] = {
    "type": "object",
    "properties": {
        "content": {
            "type": "array",
            "items": {
                "type": "object",
                "properties": {
                    "type": {"type": "string", "enum": ["image", "audio", "resource"]},
                    "data": {"type": "string"},
                    "mimeType": {"type": "string"},
                    "resource": {"type": "object"},
                },
                "required": ["type"],
            },
        }
    },
    "required": ["content"],
    "additionalProperties": False,
}


def read_media_file(call: Call, path: str) -> CallToolResult:
    """Read an image, a sound or any other binary file of up to 32 MiB, as base64 with its MIME type.

    Works only inside the allowed directories.
    """
    located = locate(call.files, path)
    with call.files.open(located, "rb") as file:
        size = os.fstat(file.fileno()).st_size
        if size > MAX_MEDIA_BYTES:
            raise ToolError(
                f"The file has {size} bytes, and read_media_file takes at most {MAX_MEDIA_BYTES >> 20} MiB. "
                "Read a smaller version of it, or use read_text_file if it is text."
            )
        data = base64.b64encode(file.read(size)).decode()
    real = call.files.resolve(located)
    mime_type = _MEDIA_TYPES.get(os.path.splitext(real)[1].lower(), "application/octet-stream")
    block: ImageContent | AudioContent | EmbeddedResource
    if mime_type.startswith("image/"):
        block = ImageContent(type="image", data=data, mime_type=mime_type)
    elif mime_type.startswith("audio/"):
        block = AudioContent(type="audio", data=data, mime_type=mime_type)
    else:
        uri = "file://" + quote(os.fsencode(real), safe="/!$&'()*+,:;=@").replace("~", "%7E")  # as Node does
        block = EmbeddedResource(
            type="resource", resource=BlobResourceContents(uri=uri, mime_type=mime_type, blob=data)
        )
    repeated = block.model_dump(mode="json", by_alias=True, exclude_none=True)
    return CallToolResult(content=[block], structured_content={"content": [repeated]})
