"""POST /tokenize and /detokenize, compatible with vLLM's clients."""

import falcon

from tiercel.api.files.source import HttpAttachmentSource
from tiercel.api.http.request import Request, parse_input
from tiercel.api.inference_stream import InferenceStream
from tiercel.api.openai.chat import ChatMessageParams, ChatRequest
from tiercel.api.openai.tools import ToolList
from tiercel.api.translation.fields import Json, TokenId
from tiercel.api.translation.response_formatter import send_json
from tiercel.errors import ApiError
from tiercel.rpc.control import ModelSelector
from tiercel.rpc.generation import Detokenize, TextDelta, TokenIds, Tokenize


class TokenizeRequest(ModelSelector, kw_only=True):
    prompt: str | None = None
    add_special_tokens: bool | None = None
    messages: ChatMessageParams | None = None
    tools: ToolList | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    chat_template_kwargs: Json | None = None

    def to_inference_request(self, request: Request) -> Tokenize:
        if self.messages is None and self.prompt is not None:
            return Tokenize(self.prompt, self.add_special_tokens is not False)
        if self.messages is None or self.prompt is not None:
            raise ApiError.invalid("Exactly one of 'prompt' and 'messages' is required.", "prompt")
        chat = ChatRequest(
            model=self.model,
            messages=self.messages,
            tools=self.tools,
            add_generation_prompt=self.add_generation_prompt,
            continue_final_message=self.continue_final_message,
            chat_template_kwargs=self.chat_template_kwargs,
        )
        return Tokenize(
            chat.to_conversation(HttpAttachmentSource(request)), bool(self.add_special_tokens)
        )


class DetokenizeRequest(ModelSelector, kw_only=True):
    tokens: list[TokenId]


class TokenizeResource:
    @parse_input(TokenizeRequest)
    def on_post(self, request: Request, response: falcon.Response, body: TokenizeRequest) -> None:
        """Convert text or a conversation to token ids."""
        stream = InferenceStream(request, body, body.to_inference_request(request))
        [tokens] = stream.collect_events(TokenIds)
        counts = {"count": len(tokens.ids), "max_model_len": stream.model.max_model_len}
        send_json(response, counts | {"tokens": tokens.ids})


class DetokenizeResource:
    @parse_input(DetokenizeRequest)
    def on_post(self, request: Request, response: falcon.Response, body: DetokenizeRequest) -> None:
        """Convert token ids to text."""
        [text] = InferenceStream(request, body, Detokenize(body.tokens)).collect_events(TextDelta)
        send_json(response, {"prompt": text.text})
