"""`tiercel batch`. Most tests call it in this process, which saves starting an interpreter."""

import json
import shutil
import signal
import subprocess

import pytest

from tests.support.batches import encode_lines, make_line, make_lines
from tests.support.models import RERANKER_MODEL, save_random_llama
from tests.support.server import BIN_DIRECTORY, wait_until
from tiercel.cli.parser import run_command
from tiercel.errors import StartError


@pytest.fixture
def input_path(tmp_path):
    return tmp_path / "in.jsonl"


@pytest.fixture
def output_path(tmp_path):
    return tmp_path / "out.jsonl"


@pytest.fixture
def arguments(input_path, output_path, tiny_model, monkeypatch):
    monkeypatch.setenv("TIERCEL_THREADS", "1")
    monkeypatch.setenv("TIERCEL_PRECISION", "auto")  # The command exports its flags.
    return ["batch", str(input_path), str(output_path), f"--model=m={tiny_model}"]


@pytest.fixture
def run_batch(arguments, input_path, output_path):
    def run_lines(lines):
        input_path.write_bytes(encode_lines(lines))
        run_command(arguments)
        return read_records(output_path)

    return run_lines


def read_records(path):
    return list(map(json.loads, path.read_bytes().splitlines()))


def get_statuses(records):
    return [record["response"] and record["response"]["status_code"] for record in records]


def test_lines_name_their_models_and_endpoints(
    arguments, input_path, output_path, tiny_model, scripted_model, capsys
):
    scripted = {"model": str(scripted_model), "temperature": 0}
    messages = [{"role": "user", "content": "greet"}]
    lines = [
        make_line("chat", "/v1/chat/completions", messages=messages, **scripted),
        make_line("vector", "/v1/embeddings", input="é", model=str(tiny_model)),
        "",
        "{",
        make_line("response", "/v1/responses", input="greet", **scripted),
        make_line("absent", model=f"{tiny_model}/absent"),
        make_line("invalid", max_tokens="x", **scripted),
    ]
    input_path.write_bytes("\r\n".join(lines).encode("utf-16"))
    run_command(arguments[:3])
    records = read_records(output_path)
    assert [record["line"] for record in records] == [1, 2, 4, 5, 6, 7]
    assert get_statuses(records) == [200, 200, None, 200, 404, 400]
    [choice] = records[0]["response"]["body"]["choices"]
    assert choice["message"]["content"] == "Hello there, friend. Bye."
    assert "Line 4: " in (status := capsys.readouterr().err)
    assert "3 completed and 3 failed" in status


def test_rerank_line(arguments, run_batch):
    arguments.append(f"--model=m={RERANKER_MODEL}")
    line = make_line(0, "/v1/rerank", query="What purrs?", documents=["A rock.", "A cat purrs."])
    [record] = run_batch([line])
    assert [result["index"] for result in record["response"]["body"]["results"]] == [1, 0]


def test_absent_model_does_not_prevent_a_resumed_run_from_ending(
    arguments, input_path, output_path, tiny_model
):
    lines = [make_line("a", model=str(tiny_model)), make_line("b", model=f"{tiny_model}/absent")]
    input_path.write_bytes(encode_lines(lines))
    run_command(arguments[:3])
    content = output_path.read_bytes()
    run_command(arguments[:3])
    assert output_path.read_bytes() == content


def test_run_resumes_after_signals_and_excludes_a_second_run(arguments, input_path, output_path):
    input_path.write_bytes(encode_lines(make_lines(300, max_tokens=8, ignore_eos=True)))
    output_path.touch()
    for signal_number, status in [(signal.SIGINT, 130), (signal.SIGKILL, -signal.SIGKILL)]:
        size = output_path.stat().st_size
        command = [BIN_DIRECTORY / "tiercel", *arguments, "--max-running", "1"]
        with subprocess.Popen(command) as process:
            wait_until(lambda size=size: output_path.stat().st_size > size, 120)
            process.send_signal(signal.SIGSTOP)
            try:
                with pytest.raises(StartError, match="another `tiercel batch` is writing"):
                    run_command(arguments)
            finally:
                process.send_signal(signal_number)
                process.send_signal(signal.SIGCONT)
        assert process.returncode == status
    *earlier_lines, _ = output_path.read_bytes().split(b"\n")
    assert len(earlier_lines) < 300
    run_command(arguments)
    assert [row["custom_id"] for row in read_records(output_path)] == list(map(str, range(300)))
    assert set(earlier_lines) < set(output_path.read_bytes().splitlines())


@pytest.mark.parametrize("kept_bytes", [1, 100, -1])
def test_torn_last_line_is_run_again(run_batch, output_path, kept_bytes):
    records = run_batch(make_lines(3))
    first, second, _ = output_path.read_bytes().splitlines(keepends=True)
    output_path.write_bytes(first + second[:kept_bytes])
    resumed = run_batch(make_lines(3))
    assert (resumed[0], get_statuses(resumed)) == (records[0], [200] * 3)


def test_corrected_and_added_lines_run_and_the_others_are_kept(run_batch, output_path):
    lines = [make_line("a"), "{", make_line("b", max_tokens="x"), make_line("removed", n=0)]
    kept, *_ = run_batch(lines)
    output_path.chmod(0o600)
    records = run_batch([make_line("new"), make_line("b"), make_line("a")])
    assert (records[2], get_statuses(records)) == (kept | {"line": 3}, [200] * 3)
    assert output_path.stat().st_mode & 0o777 == 0o600
    assert sorted(path.name for path in output_path.parent.iterdir()) == ["in.jsonl", "out.jsonl"]


@pytest.mark.parametrize("lines", [[make_line(0, prompt="changed")], [make_line("other")]])
def test_results_of_another_input_are_not_overwritten(run_batch, output_path, lines):
    records = run_batch(make_lines(1))
    with pytest.raises(StartError, match="custom_id '0', whose request is changed or missing"):
        run_batch(lines)
    assert read_records(output_path) == records


@pytest.mark.parametrize("change", ["model", "precision", "weights"])
def test_results_of_another_model_are_not_kept(
    run_batch, arguments, output_path, tmp_path, tiny_model, scripted_model, change
):
    records = run_batch(make_lines(1))
    directory = shutil.copytree(tiny_model, tmp_path / "moved")
    arguments.append(f"--model=m={directory}")
    assert run_batch(make_lines(1)) == records
    if change == "weights":
        save_random_llama(
            directory, edit=lambda model: model.model.layers[1].mlp.up_proj.weight.neg_()
        )
    else:
        arguments.append(f"--model=m={scripted_model}" if change == "model" else "--precision=q4")
    with pytest.raises(StartError, match="line 1 from a model whose weights, precision or"):
        run_batch(make_lines(2))
    assert read_records(output_path) == records


@pytest.mark.parametrize(
    "content", [b"notes", b"\n", b'{"id":"batch_req_1"}\n', b'{"id":"batch_req_1"}', b"{}\n"]
)
def test_another_file_is_not_overwritten(run_batch, output_path, content):
    output_path.write_bytes(content)
    with pytest.raises(StartError, match="is not a result"):
        run_batch(make_lines(1))
    assert output_path.read_bytes() == content


def test_input_is_not_overwritten(run_batch, input_path, output_path):
    input_path.touch()
    output_path.hardlink_to(input_path)
    with pytest.raises(StartError, match="same file as IN"):
        run_batch(make_lines(1))


def test_command_fails_if_no_line_succeeds(run_batch):
    with pytest.raises(StartError, match="0 completed and 2 failed"):
        run_batch(make_lines(2, model="other"))
