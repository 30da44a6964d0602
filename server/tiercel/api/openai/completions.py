"""POST /v1/completions."""

import falcon

from tiercel.api.http.request import Request, parse_input
from tiercel.api.inference_stream import InferenceStream
from tiercel.api.openai.choices import (
    ChoicesFormatter,
    ChoicesRequest,
    format_prompt_logprobs,
    format_token,
)
from tiercel.api.translation.choice_accumulator import ChoiceAccumulator
from tiercel.api.translation.fields import (
    Json,
    OptionalLimit,
    TextOrTokens,
    TopLogprobCount,
    reject_parameter,
    to_batch,
)
from tiercel.api.translation.response_formatter import ResponseMetadata, send_generation
from tiercel.rpc.common import Usage
from tiercel.rpc.generation import Generation, Prompts, TokenLogprob

DEFAULT_MAX_TOKENS = 16  # OpenAI's default
_MAX_SUFFIX_CHARACTERS = 2**24  # over all prompts, each of which repeats the suffix


class CompletionRequest(ChoicesRequest, kw_only=True):
    prompt: TextOrTokens
    max_tokens: OptionalLimit | None = None
    echo: bool | None = None
    logprobs: TopLogprobCount | None = None
    best_of: int | None = None
    suffix: str | None = None

    def translate_request(self) -> Generation:
        if self.best_of not in (None, self.n or 1):
            reject_parameter("best_of", "must equal 'n'")
        return self.to_generation(
            self.to_prompts(),
            DEFAULT_MAX_TOKENS if self.max_tokens is None else self.max_tokens,
            self.logprobs,
        )

    def to_prompts(self) -> Prompts:
        items = to_batch(self.prompt, "prompt")
        if self.suffix and (self.echo or not isinstance(items[0], str)):
            reject_parameter("suffix", "cannot be combined with 'echo' or with token ids")
        if len(self.suffix or "") * len(items) > _MAX_SUFFIX_CHARACTERS:
            reject_parameter(
                "suffix", f"times the prompts exceeds {_MAX_SUFFIX_CHARACTERS} characters"
            )
        return Prompts(items, bool(self.echo), self.suffix or "")


class CompletionFormatter(ChoicesFormatter):
    id_prefix = "cmpl-"
    response_object = chunk_object = "text_completion"

    def __init__(
        self, metadata: ResponseMetadata, body: CompletionRequest, generation: Generation
    ) -> None:
        super().__init__(metadata, body, generation)
        self._choices_per_prompt = generation.n

    def format_response(self, choices: list[ChoiceAccumulator], usage: Usage) -> Json:
        response = super().format_response(choices, usage)
        for index, choice in enumerate(choices):
            if choice.prompt_logprobs:
                entries = format_prompt_logprobs(choice.prompt_logprobs)
                for fields in response["choices"][index : index + self._choices_per_prompt]:
                    fields["prompt_logprobs"] = entries
        return response

    def format_delta(self, text: str | None) -> Json:
        return {"text": text or ""}

    def format_content(self, choice: ChoiceAccumulator) -> Json:
        return {"text": choice.get_text()}

    def format_logprobs(self, logprobs: list[TokenLogprob]) -> Json:
        return {
            "tokens": [format_token(token.piece) for token in logprobs],
            "token_logprobs": [token.logprob for token in logprobs],
            "top_logprobs": [_format_top_logprobs(token) for token in logprobs],
            "text_offset": [token.offset for token in logprobs],
        }


def _format_top_logprobs(token: TokenLogprob) -> dict[str, float] | None:
    """Return the logprobs of the most likely tokens and of the sampled token."""
    if token.logprob is None:
        return None
    logprobs: dict[str, float] = {}
    for token_bytes, logprob in [*token.top, (token.piece, token.logprob)]:
        logprobs.setdefault(format_token(token_bytes), logprob)
    return logprobs


class CompletionsResource:
    @parse_input(CompletionRequest)
    def on_post(self, request: Request, response: falcon.Response, body: CompletionRequest) -> None:
        """Create a text completion."""
        generation = body.translate_request()
        stream = InferenceStream(request, body, generation)
        formatter = CompletionFormatter(stream, body, generation)
        send_generation(response, stream, formatter, body.stream, generation.choice_count)
