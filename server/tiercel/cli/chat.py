"""`tiercel chat`."""

import base64
import mimetypes
import os
import sys
import time
from argparse import ArgumentParser, Namespace
from contextlib import closing, suppress
from pathlib import Path

from tiercel.cli.options import make_range_parser
from tiercel.cli.remote import (
    add_connection_flags,
    build_credentials,
    escape_control_characters,
    find_default_model,
    translate_errors,
)
from tiercel.client.stream import SseParser, stream_chat
from tiercel.client.transport import Credentials, JsonObject, ServerError
from tiercel.errors import StartError

_DEFAULT_URL = "http://127.0.0.1:8000"
_KEYBOARD_HELP = "Ctrl-C stops a reply, /clear clears the conversation, and Ctrl-D exits."


def configure_chat(parser: ArgumentParser) -> None:
    parser.epilog = "Piped input is sent as one message, and only the reply is printed."
    parser.add_argument(
        "url",
        nargs="?",
        default=os.environ.get("TIERCEL_URL") or _DEFAULT_URL,
        metavar="URL",
        help=f"The server. Default: TIERCEL_URL, or {_DEFAULT_URL}.",
    )
    add_connection_flags(parser)
    parser.add_argument("--system", default="", metavar="TEXT", help="System prompt.")
    parser.add_argument(
        "--image",
        action="append",
        default=[],
        type=Path,
        metavar="FILE",
        help="An image to send with the first message. Repeat the flag for several.",
    )
    parser.add_argument(
        "--temperature",
        type=make_range_parser(float, 0),
        metavar="N",
        help="Sampling temperature; 0 is greedy.",
    )
    parser.add_argument(
        "--max-tokens", type=make_range_parser(int, 1), metavar="N", help="Maximum reply length."
    )
    parser.set_defaults(handler=_run_chat)


def _run_chat(args: Namespace) -> None:
    image_parts = list(map(_read_image_part, args.image))
    credentials = build_credentials(args.url, args.key, args.ca)
    with translate_errors(args.url):
        model = args.model or find_default_model(args.url, credentials)
    options = {"model": model, "temperature": args.temperature, "max_tokens": args.max_tokens}
    fields = {name: value for name, value in options.items() if value is not None}
    conversation = _Conversation(args.url, credentials, fields, args.system, image_parts)
    if sys.stdin.isatty():
        _print_dimmed(f"{escape_control_characters(model)} at {args.url}. {_KEYBOARD_HELP}")
        _run_repl(conversation)
    elif message := sys.stdin.buffer.read().decode(errors="replace").strip():
        conversation.send_message(message)
    else:
        raise StartError("the input is empty; pipe a message in, or run this in a terminal")


def _read_image_part(path: Path) -> JsonObject:
    try:
        encoded = base64.b64encode(path.expanduser().read_bytes()).decode()
    except OSError as error:
        raise StartError(f"cannot read the image {path}: {error.strerror}") from None
    media_type = mimetypes.guess_type(path)[0] or "application/octet-stream"
    return {"type": "image_url", "image_url": {"url": f"data:{media_type};base64,{encoded}"}}


class _Conversation:
    def __init__(
        self,
        url: str,
        credentials: Credentials,
        fields: JsonObject,
        system_prompt: str,
        image_parts: list[JsonObject],
    ) -> None:
        self._image_parts = image_parts
        self._url, self._credentials, self._fields = url, credentials, fields
        self._system_messages = (
            [{"role": "system", "content": system_prompt}] if system_prompt else []
        )
        self.history: list[JsonObject] = []

    def send_message(self, content: str) -> str:
        """Print the reply and return a line of statistics.

        The printed text is added to `history`, even if the reply was interrupted.
        """
        user_message: JsonObject = {"role": "user", "content": content}
        if self._image_parts and not self.history:
            user_message["content"] = [*self._image_parts, {"type": "text", "text": content}]
        body = self._fields | {"messages": [*self._system_messages, *self.history, user_message]}
        parser, start_time = SseParser(), time.perf_counter()
        text, finish_reason, token_count = "", None, 0
        try:
            with (
                translate_errors(self._url),
                closing(stream_chat(self._url, body, self._credentials)) as chunks,
            ):
                for event in (event for chunk in chunks for event in parser.parse_chunk(chunk)):
                    if event.reasoning:
                        _print_dimmed(escape_control_characters(event.reasoning), end="")
                    text += event.text
                    print(escape_control_characters(event.text), end="", flush=True)
                    finish_reason = event.finish_reason or finish_reason
                    token_count = event.usage.completion_tokens if event.usage else token_count
                if not finish_reason:
                    raise ServerError("the stream ended without a finish_reason")
        finally:
            if text:
                self.history += [user_message, {"role": "assistant", "content": text}]
                print(flush=True)
        tokens_per_second = token_count / (time.perf_counter() - start_time)
        suffix = ", ended by the length limit" if finish_reason == "length" else ""
        return f"{token_count} tokens, {tokens_per_second:.0f} tok/s{suffix}"


def _run_repl(conversation: _Conversation) -> None:
    with suppress(ImportError):
        import readline  # noqa: F401  (gives input() editing and history)

    while True:
        try:
            message = input("> ").strip()
            if message == "/clear":
                conversation.history.clear()
                _print_dimmed("The conversation is cleared.")
            elif message:
                _print_dimmed(conversation.send_message(message))
        except KeyboardInterrupt:
            _print_dimmed(" Stopped. Ctrl-D exits.")
        except StartError as error:
            print(f"tiercel: {error}", file=sys.stderr)
        except EOFError:
            print()
            return


def _print_dimmed(text: str, end: str = "\n") -> None:
    """Print to stderr, with the ANSI dim attribute if it is a terminal."""
    styled_text = f"\x1b[2m{text}\x1b[0m" if sys.stderr.isatty() else text
    print(styled_text, end=end, file=sys.stderr, flush=True)
