"""`tiercel bench`."""

import json
import signal
import sys
from argparse import ArgumentParser, Namespace
from dataclasses import asdict, astuple

from tiercel.cli.options import add_json_flag, make_range_parser
from tiercel.cli.remote import (
    add_connection_flags,
    build_credentials,
    escape_control_characters,
    find_default_model,
    translate_errors,
)
from tiercel.client.load import LoadGenerator, LoadResult

_REQUESTS_PER_USER = 4


def configure_bench(parser: ArgumentParser) -> None:
    parser.add_argument("url", metavar="URL", help="The server, such as http://127.0.0.1:8000.")
    add_connection_flags(parser)
    parser.add_argument(
        "--users",
        type=make_range_parser(int, 1, 4096),
        default=1,
        metavar="N",
        help="Concurrent requests. Default: %(default)s.",
    )
    parser.add_argument(
        "--requests",
        type=make_range_parser(int, 1, 10**5),
        metavar="N",
        help=f"Total requests. Default: {_REQUESTS_PER_USER} per user.",
    )
    parser.add_argument(
        "--prompt-tokens",
        type=make_range_parser(int, 1, 2**21),
        default=256,
        metavar="N",
        help="Prompt tokens per request. Default: %(default)s.",
    )
    parser.add_argument(
        "--output-tokens",
        type=make_range_parser(int, 1),
        default=128,
        metavar="N",
        help="Output tokens per request. Default: %(default)s.",
    )
    add_json_flag(parser)
    parser.set_defaults(handler=_run_benchmark)


def _run_benchmark(args: Namespace) -> None:
    # Python's own SIGINT handler would wait for the threads of running requests.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    credentials = build_credentials(args.url, args.key, args.ca)
    request_count = args.requests or _REQUESTS_PER_USER * args.users
    with translate_errors(args.url):
        model = args.model or find_default_model(args.url, credentials)
        generator = LoadGenerator(args.url, credentials, model)
        result = generator.run_load(
            args.users, request_count, args.prompt_tokens, args.output_tokens
        )
    print(json.dumps(asdict(result)) if args.json else _format_report(result))
    if result.output_tokens < request_count * args.output_tokens:
        print(f"Some replies ended before {args.output_tokens} tokens.", file=sys.stderr)


def _format_report(result: LoadResult) -> str:
    count = result.requests
    lines = [
        f"{escape_control_characters(result.model)}: {count} requests, {result.users} at a time, "
        f"in {result.seconds:.1f} s",
        f"Each had {result.prompt_tokens / count:.0f} prompt tokens "
        f"({result.cached_tokens / count:.0f} cached) "
        f"and {result.output_tokens / count:.0f} output tokens, on average.",
        "",
        f"{'Output tok/s':<20}{result.output_tokens_per_second:>10.1f}",
        "",
        f"{'Milliseconds':<20}{'p50':>10}{'p90':>10}{'p99':>10}",
    ]
    latencies = {
        "Time to first token": result.first_token_seconds,
        "Inter-token latency": result.gap_seconds,
        "Request latency": result.request_seconds,
    }
    lines += [
        f"{label:<20}" + "".join(f"{1000 * seconds:>10.1f}" for seconds in astuple(percentiles))
        for label, percentiles in latencies.items()
        if percentiles
    ]
    return "\n".join(lines)
