"""A file in a multipart form. A large one is spooled to disk, so it takes little memory."""

from contextlib import ExitStack
from tempfile import SpooledTemporaryFile

from falcon.media.multipart import BodyPart

from tiercel.errors import ApiError
from tiercel.rpc.files import CHUNK_BYTES
from tiercel.settings import MIB, Settings

_MAX_MEMORY_BYTES = MIB


class Upload:
    def __init__(self, part: BodyPart, resources: ExitStack) -> None:
        """`resources` takes ownership of `content`, which is positioned at its start."""
        self.name, self.media_type = part.filename or "", part.content_type
        self.content = resources.enter_context(SpooledTemporaryFile(_MAX_MEMORY_BYTES))  # noqa: SIM115
        self.size = 0
        while data := part.stream.read(CHUNK_BYTES):
            try:
                self.size += self.content.write(data)
            except OSError as error:
                message = f"The server cannot write a temporary file: {error.strerror}."
                raise ApiError(507, message, "insufficient_storage", "file") from None
        self.content.seek(0)


def make_size_error(settings: Settings) -> ApiError:
    message = (
        f"The file is too large: the limit is {settings.max_file_mib} MiB, "
        f"or {settings.max_batch_mib} MiB with purpose 'batch'."
    )
    return ApiError(413, message, "file_too_large", "file")
