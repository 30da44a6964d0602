"""The language of a GBNF grammar after its conversion to Lark."""

import pytest

from tests.support.complexity import count_executed_lines
from tests.support.structured import create_matcher, is_accepted
from tiercel.errors import ApiError
from tiercel.node.structured.gbnf import convert_gbnf_to_lark
from tiercel.node.structured.output_spec import OutputSpec
from tiercel.rpc.generation import OutputFormat

LIST_GRAMMAR = r"""
root ::= list  # It's a "comment" with a [.
list ::= "[" ws (
  item ("," ws item)*  # one or more
)? "]"
item ::= list | "\"" ([^"\\\x7F\x00-\x1F] | "\\" ["\\/bfnrt])* "\""
ws ::= | " " | "\n" [ \t]{0,2}
"""


def create_spec(source):
    return OutputSpec(OutputFormat("gbnf", source, "grammar"))


@pytest.mark.parametrize(
    ("source", "valid", "invalid"),
    [
        (LIST_GRAMMAR, ["[]", '[ "é\\n",\n\t[[]]]'], ["[", '["\n"]', "[  ]"]),
        ('root ::= [a-z]+ "ing"', ["singing"], ["ing"]),
        ('root ::= . "." [.]', ["\n..", "🦊.."], ["aa.", "a.a"]),
        (r'root ::= [a\-c]+ "\-" "\\-"', ["a-c-\\-"], ["b-\\-"]),
        ("root ::= [|&&~~]+", ["&~|"], ["a"]),
        ("root ::= [+--]+ [^^a-c-]", ["+,-d"], ["+^", "+b", ".d"]),
        (r"root ::= [\x41-\u0043\]\[/-]+", ["ABC][/-"], ["D", "\\"]),
        (r'root ::= "\[a\]" "\\[" "\xe9"', ["[a]\\[é"], []),
        ('root ::= "a\tb\nc" [\n]', ["a\tb\nc\n"], []),
        ('root ::= "#\\"#" [#\\]#]+ # "c"', ['#"#]#'], ['#"##c']),
        ('root ::= start a A 1\nstart ::= "s"\na ::= "a"\nA ::= "b"\n1 ::= "c"', ["sabc"], []),
        ('root ::= "a"{0} "b" ("c" | [d]+){0,0} "e"{0,}', ["b", "bee"], ["ab", "bc", "bd"]),
        ('root ::= "(" (root | item){0,1} ")" item\nitem ::= "a"{0}', ["(())"], ["(a)", "()a"]),
        ('root ::= [a-z]+ "ing" root{0}', ["singing"], ["sing1"]),
    ],
    ids=lambda value: value[:24] if isinstance(value, str) else "",
)
def test_grammar_keeps_its_language(source, valid, invalid):
    for text in valid + invalid:
        assert is_accepted(create_spec(source), text) == (text in valid), text


@pytest.mark.parametrize(
    ("source", "message_part"),
    [
        ("root ::= missing", "does not define 'missing'"),
        ('first ::= "a"', "no rule named 'root'"),
        ('root ::= "a"{1,0}', "range"),
        ('# comment\nroot ::= ("a"\n', "Expected '.' at line 4"),
        ("root ::= " + "(" * 5000, "nested too deeply"),
        ("root ::= " + '("a" | "b" ' * 250 + ")*" * 250, "nested too deeply"),
        ("".join(f"r{index} ::= .\n" for index in range(1001)), "at most 1000 rules"),
    ],
    ids=lambda value: value[:24],
)
def test_invalid_grammar_is_rejected_with_cause(source, message_part):
    with pytest.raises(ApiError, match=message_part):
        create_matcher(create_spec(source))


def test_executed_lines_are_linear_in_chain_length():
    def count_lines(rule_count):
        chain = "".join(f"r{index} ::= r{index + 1}\n" for index in range(rule_count))
        source = f'root ::= r0\n{chain}r{rule_count} ::= "a"'
        return count_executed_lines(lambda: convert_gbnf_to_lark(source))

    assert count_lines(200) < 11 * count_lines(20)


def test_comments_are_removed():
    assert convert_gbnf_to_lark("# a\nroot ::= . # b") == convert_gbnf_to_lark("root ::= .")
