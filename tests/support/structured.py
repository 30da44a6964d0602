"""Runs the grammar and the output parser of an OutputSpec on text, without a model."""

from functools import cache

import llguidance

from tiercel.node.structured import vocabulary
from tiercel.node.structured.output_parser import OutputParser
from tiercel.node.structured.schema_compiler import SchemaCompiler
from tiercel.rpc.generation import ReasoningDelta, ToolCallDelta, ToolCallStart


@cache
def load_byte_tokenizer():
    """Return a tokenizer in which each byte is the token with that id."""
    return llguidance.LLTokenizer("byte")


def create_matcher(spec):
    def compile_definitions(definitions):
        source = vocabulary.serialize_grammar(definitions)
        matcher = vocabulary.create_matcher(load_byte_tokenizer(), source)
        if matcher.is_error():
            raise ValueError(matcher.get_error())
        return matcher

    return SchemaCompiler(spec, compile_definitions).compile_spec()


def is_accepted(spec, text):
    matcher = create_matcher(spec)
    return matcher.consume_tokens(list(text.encode())) and matcher.is_accepting()


def parse_in_chunks(spec, text, chunk_size):
    """Return the reasoning, the answer and the calls."""
    events, answer = [], []
    parser = OutputParser(spec, 0, events.append, answer.append)
    for offset in range(0, len(text), chunk_size):
        parser.feed(text[offset : offset + chunk_size])
    parser.feed("", final=True)
    calls = [
        (
            start.name,
            "".join(
                event.text
                for event in events
                if type(event) is ToolCallDelta and event.index == index
            ),
        )
        for index, start in enumerate(event for event in events if type(event) is ToolCallStart)
    ]
    return (
        "".join(event.text for event in events if type(event) is ReasoningDelta),
        "".join(answer),
        calls,
    )
