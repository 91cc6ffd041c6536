"""A conversation that keeps its cache."""

import pytest

from lmkiln.errors import InputError
from lmkiln.modeling.chat_session import ChatSession
from lmkiln.modeling.inference import TrainedModel
from support import new_run, prose
from support.families import ADAMW, PRETRAINED, write_base
from support.training import train

GREEDY = {"temperature": 0, "max_new_tokens": 6}


def chat_model(folder, model):
    write_base(folder / "base", max_position_embeddings=160)
    run = new_run(folder, task="sft", model=model, train=ADAMW | {"steps": 5})
    train(run)
    return TrainedModel.from_run(run)


def counting_tokens(model):
    fed = []
    model.parallel.model.register_forward_pre_hook(lambda _, inputs: fed.append(inputs[0].shape[1]))
    return fed


@pytest.mark.parametrize("section", [{}, PRETRAINED, {"kind": "cognet"}])
def test_each_reply_is_that_to_the_whole_conversation_read_afresh(tmp_path, section):
    model = chat_model(tmp_path, section)
    session = ChatSession(model, "Be brief.", GREEDY)
    fed = counting_tokens(model)
    for message in ("The old cat?", "And Nobody?", "Why?"):
        fed.clear()
        reply = "".join(session.reply(message))
        with_the_cache = fed[0]
        fed.clear()
        assert reply == model.generate([turn.message() for turn in session.turns[:-1]], **GREEDY)
    assert with_the_cache < fed[0] / 2 or section == {"kind": "cognet"}


@pytest.mark.parametrize("section", [{}, PRETRAINED])
def test_a_full_context_loses_the_oldest_exchanges_and_a_message_that_cannot_fit_loses_nothing(tmp_path, section):
    model = chat_model(tmp_path, section)
    session = ChatSession(model, "Be brief.", GREEDY)
    for message in prose(10, sentences=1):
        reply = "".join(session.reply(message))
        if notes := [note for note in session.notes if "context was full" in note]:
            break
    forgotten = int(notes[0].split()[-2])
    seen = [session.turns[0], *session.turns[1 + 2 * forgotten : -1]]
    assert reply == model.generate([turn.message() for turn in seen], **GREEDY)

    before = session.turns
    with pytest.raises(InputError, match="context holds 160"):
        list(session.reply(prose(1, sentences=30)[0]))
    assert session.turns == before


def test_a_model_of_plain_text_is_refused(tmp_path):
    run = new_run(tmp_path, train={"steps": 1})
    train(run)
    with pytest.raises(InputError, match="not trained on conversations"):
        ChatSession(TrainedModel.from_run(run), None, {})
