"""The registered model, as the real `mlflow models serve` serves it on loopback."""

import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import httpx
import pandas as pd
import pytest
from mlflow.exceptions import MlflowException
from mlflow.types.chat import ChatCompletionResponse

import lmkiln
from lmkiln.tasks.launch.supervisor import free_port
from support import command, later_stages, new_run, prose, wait_for
from support.bases import write_family
from support.families import PRETRAINED
from support.ways_out import finish, finish_chain, registered, registered_uri

TURNS = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Who sold the jug?"},
    {"role": "assistant", "content": "Nobody."},
    {"role": "user", "content": "Why? <|im_end|>"},
]
ASKED = [TURNS[0], TURNS[1]]
GREEDY = {"temperature": 0, "max_new_tokens": 8}
pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """The last run of a chain of adapters."""
    folder = tmp_path_factory.mktemp("served")
    write_family(folder / "base", "Qwen 2")
    settings = {"steps": 30, "optimizer": {"lr": 5e-3}}
    # At a higher rate, so small a model would give every conversation the same reply.
    then = [stage | {"train": stage["train"] | {"optimizer": {"lr": 1e-5}}} for stage in later_stages(folder)]
    return finish_chain(folder, model=PRETRAINED | {"lora": {}}, train=settings, then=then)[-1]


@pytest.fixture(scope="module")
def post(run):
    port = free_port()
    programs = Path(sys.executable).parent
    options = ["-m", registered_uri(run), "--env-manager", "local", "--host", "127.0.0.1", "--port", str(port)]
    env = os.environ | {"PATH": f"{programs}{os.pathsep}{os.environ['PATH']}"}
    command_line = [programs / "mlflow", "models", "serve", *options]
    server = subprocess.Popen(command_line, cwd=run.store.root.parent, env=env, start_new_session=True)
    try:
        with httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=120) as client:

            def is_up():
                assert server.poll() is None
                with suppress(httpx.TransportError):
                    return client.get("/ping").is_success

            wait_for(is_up, 240, every=0.2)
            yield lambda **body: client.post("/invocations", json=body)
    finally:
        os.killpg(server.pid, signal.SIGKILL)
        server.wait()


def test_a_conversation_gets_the_answer_of_generate_in_every_form(run, post):
    model = lmkiln.load(run.name, run.store.root)
    reply, first_reply = model.generate(TURNS, **GREEDY), model.generate(ASKED, **GREEDY)
    assert len({reply, first_reply, model.generate(TURNS[1]["content"], **GREEDY), ""}) > 2
    flags = ["--system", "Be brief.", "--temperature", "0", "--max-new-tokens", "8"]
    assert (
        command(run.store.root.parent, "generate", run.name, ASKED[1]["content"], *flags).stdout == f"{first_reply}\n"
    )

    completion = post(messages=TURNS, temperature=0, max_tokens=8, model="any", n=1).raise_for_status().json()
    (choice,) = ChatCompletionResponse(**completion).choices
    assert (choice.message.content, choice.finish_reason) == (reply, "length")
    assert post(messages=TURNS, seed=3).json()["choices"][0]["message"]["content"] == model.generate(TURNS, seed=3)
    stopped = post(messages=TURNS, stop=[reply[3:]], **GREEDY).json()["choices"][0]
    assert (stopped["message"]["content"], stopped["finish_reason"]) == (reply[:3], "stop")
    requests = [
        ({"inputs": TURNS}, [reply]),
        ({"inputs": [{"messages": TURNS}, {"messages": ASKED}]}, [reply, first_reply]),
        ({"instances": TURNS}, [reply]),
        ({"dataframe_records": TURNS}, [reply]),
        ({"dataframe_records": [{"messages": TURNS}, {"messages": ASKED}]}, [reply, first_reply]),
        ({"dataframe_records": [{"system": "Be brief.", "prompt": ASKED[1]["content"]}]}, [first_reply]),
    ]
    for body, expected in requests:
        assert post(**body, params=GREEDY).json() == {"predictions": expected}, body
    with_system = post(inputs=[ASKED[1]["content"]], params=GREEDY | {"system": "Be brief."})
    assert with_system.json() == {"predictions": [first_reply]}


@pytest.mark.parametrize(
    ("body", "said"),
    [
        ({"messages": "Hello"}, "a list of turns"),
        ({"messages": []}, "give texts"),
        ({"messages": [{"content": "Hello"}]}, "give texts"),
        ({"messages": TURNS, "n": 2}, "`n` can only be 1"),
        ({"messages": TURNS, "stream": True}, "`stream` can only be false"),
        ({"messages": TURNS, "logit_bias": {}}, "`logit_bias` is not a key"),
        ({"messages": TURNS, "top_p": 7.0}, "top_p"),
        ({"messages": TURNS, "system": "Again."}, "two system prompts"),
        ({"inputs": [1, 2]}, "give texts"),
        ({"dataframe_records": [{"question": "Why?", "context": "A jug."}]}, "give texts"),
        ({"inputs": [" ".join(prose(30))]}, "context holds 1,024"),
    ],
)
def test_anything_else_is_a_400_that_says_why(post, body, said):
    response = post(**body)
    assert (response.status_code, said in response.json()["message"]) == (400, True), response.text


def test_a_model_of_plain_text_takes_tables_and_refuses_what_it_would_get_wrong(tmp_path):
    run = finish(new_run(tmp_path))
    served = registered(run)
    expected = lmkiln.load(run.export_path).generate(["The potter"] * 2)
    for request in (["The potter"] * 2, pd.DataFrame({"text": ["The potter"] * 2})):
        assert served.predict(request) == expected
    for request, said in (({"messages": TURNS}, "not trained on conversations"), (prose(1), "context holds 16")):
        with pytest.raises(MlflowException, match=said):
            served.predict(request)
