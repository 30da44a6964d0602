"""LLM's inputs, errors and life cycle."""

import asyncio
import pickle
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest

from tests.support.models import save_random_lora
from tests.support.server import wait_until
from tiercel import LLM, RequestError
from tiercel.errors import StartError

GREEDY = {"temperature": 0, "max_tokens": 4}


@pytest.fixture(scope="module")
def llm(tiny_model):
    with LLM(tiny_model, threads=1, speculation=False, max_running=8, max_queue=4) as llm:
        yield llm


def list_tokens(results):
    return [result.token_ids for result in results]


def list_mapped_weights():
    lines = Path("/proc/self/maps").read_text().splitlines()
    return {line for line in lines if line.endswith(".packed")}


def start_script(directory, source, model):
    (directory / "script.py").write_text(source)
    command = [sys.executable, directory / "script.py", model]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def test_input_forms_are_equivalent(llm):
    [expected] = llm.generate("One two", **GREEDY)
    ids = expected.prompt_token_ids
    forms = [["One two"], iter(["One two"]), np.array(["One two"]), {"prompt": "One two"}]
    for prompts in [*forms, ids, [ids], np.array(ids), [np.array(ids)], [np.str_("One two")]]:
        assert list_tokens(llm.generate(prompts, **GREEDY)) == [expected.token_ids]
    assert llm.generate([]) == []
    assert pickle.loads(pickle.dumps(expected)) == expected


def test_max_tokens_none_fills_context(llm):
    [result] = llm.generate([1] * 1000, max_tokens=None, ignore_eos=True)
    assert (len(result.token_ids), result.finish_reason) == (24, "length")


def test_threads_exceed_queue_and_keep_input_order(llm):
    prompts = [{"prompt": [index] * 3, "max_tokens": 1 + index % 5} for index in range(100)]
    with ThreadPoolExecutor(4) as pool:
        runs = list(pool.map(lambda _: llm.generate(prompts, seed=1, ignore_eos=True), range(4)))
    for results in runs:
        assert [result.prompt_token_ids[0] for result in results] == list(range(100))
        assert list_tokens(results) == list_tokens(runs[0])


def test_call_inside_running_event_loop(tiny_model):
    async def generate_text():
        with LLM(tiny_model, threads=1) as llm:
            return llm.generate("a", **GREEDY)

    assert len(asyncio.run(generate_text())[0].token_ids) == 4


@pytest.mark.parametrize("prompt", ["a " * 2000, "", None, 7, b"a", "\ud800", [10**6], ["a"]])
def test_invalid_prompt_is_named_by_index(llm, prompt):
    prompts = ["a"] * 30 + [prompt, "b"]
    with pytest.raises(RequestError, match=r"^prompts\[30\]: ") as caught:
        llm.generate(prompts, **GREEDY)
    assert (caught.value.index, caught.value.status) == (30, 400)
    assert any(caught.value.results)
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)
    results = llm.generate(prompts, return_exceptions=True, **GREEDY)
    assert [i for i, result in enumerate(results) if isinstance(result, RequestError)] == [30]


def test_invalid_arguments_are_named(llm, tiny_model, tmp_path):
    with pytest.raises(TypeError, match="'temprature'; did you mean 'temperature'"):
        llm.generate("a", temprature=0)
    with pytest.raises(TypeError, match="'stream'"):
        llm.chat("a", stream=True)
    with pytest.raises(RequestError, match=r"prompts\[1\]: Unexpected field 'sead'"):
        llm.generate(["a", {"prompt": "b", "sead": 1}])
    with pytest.raises(RequestError, match="Invalid 'top_p'"):
        llm.generate("a", top_p=2)
    with pytest.raises(RequestError, match="'temperature': expected a finite number, not nan"):
        llm.generate("a", temperature=float("nan"))
    with pytest.raises(TypeError, match="'contxt'; did you mean 'context'"):
        LLM(tiny_model, contxt=512)
    with pytest.raises(StartError, match="precision"):
        LLM(tiny_model, precision="q3")
    with pytest.raises(StartError, match="cannot serve"):
        LLM(tmp_path)


def test_adapter_is_selected_by_routing_key(llm, tiny_model, tmp_path):
    save_random_lora(tiny_model, tmp_path)
    with LLM(tiny_model, adapter=f"a={tmp_path}", threads=1) as other:
        prompts = [{"prompt": "Hi"}, {"prompt": "Hi", "routing_key": "a"}]
        base, adapted = list_tokens(other.generate(prompts, **GREEDY))
    assert [base] == list_tokens(llm.generate("Hi", **GREEDY))
    assert adapted != base


def test_progress_bar_is_written_to_stderr(llm, capsys):
    llm.generate(["a"] * 3, **GREEDY)
    assert capsys.readouterr() == ("", "")
    llm.generate(["a"] * 3, progress=True, **GREEDY)
    output = capsys.readouterr()
    assert not output.out
    assert "3/3 prompts" in output.err


def test_close_ends_calls_and_frees_model(scripted_model):
    mapped_before, process = list_mapped_weights(), psutil.Process()
    llm = LLM(scripted_model, threads=2)
    assert list_mapped_weights() - mapped_before
    [error] = llm.generate("", return_exceptions=True)  # It must not keep the model alive.
    with ThreadPoolExecutor(1) as pool:
        call = pool.submit(llm.chat, ["forever"] * 20, temperature=0)
        start_seconds = process.cpu_times().user
        wait_until(lambda: process.cpu_times().user > start_seconds + 0.1)
        llm.close()
        with pytest.raises(RuntimeError, match="closed"):
            call.result()
    assert list_mapped_weights() <= mapped_before
    assert error.index == 0
    llm.close()
    with pytest.raises(RuntimeError, match="closed"):
        llm.generate("a")


def test_unreferenced_model_is_freed(scripted_model):
    mapped_before, threads_before = list_mapped_weights(), set(threading.enumerate())
    assert LLM(scripted_model, threads=1).chat("greet", temperature=0)[0].text.endswith("Bye.")
    assert list_mapped_weights() <= mapped_before
    wait_until(lambda: set(threading.enumerate()) <= threads_before)


def test_script_keeps_its_process_state(scripted_model, tmp_path):
    source = """
import logging, os, signal, socket, sys, threading, warnings
import numpy
import tiercel

assert not [name for name in sys.modules if name.startswith("tiercel.")]

def get_state():
    handlers = list(map(signal.getsignal, signal.valid_signals()))
    pil_filters = [entry for entry in warnings.filters if "PIL" in str(entry)]
    root = logging.getLogger()
    return handlers, pil_filters, root.handlers[:], root.level, socket.socket, sys.stdout

state = get_state()
llm = tiercel.LLM(sys.argv[1], threads=1)
llm.chat("json", response_format={"type": "json_object"}, max_tokens=3)
assert get_state() == state and threading.stack_size() == 0
warnings.simplefilter("ignore", DeprecationWarning)
if not os.fork():
    try:
        llm.chat("greet")
    except RuntimeError as error:
        sys.exit(print(error))
os.wait()
try:
    print("started", flush=True)
    llm.chat(["forever"] * 1000, temperature=0)
except KeyboardInterrupt:
    print(llm.chat("greet", temperature=0)[0].text)
threading.Thread(target=lambda: llm.chat("forever", temperature=0), daemon=True).start()
"""
    with start_script(tmp_path, source, scripted_model) as script:
        try:
            assert "before a fork" in script.stdout.readline(), script.stderr.read()
            assert script.stdout.readline() == "started\n"
            process = psutil.Process(script.pid)
            start_seconds = process.cpu_times().user
            wait_until(lambda: process.cpu_times().user > start_seconds + 0.2)
            script.send_signal(signal.SIGINT)
            stdout, _ = script.communicate(timeout=60)
        finally:
            script.kill()
    assert (stdout, script.returncode) == ("Hello there, friend. Bye.\n", 0)
