import pytest

from tests.rollout.talker import SOURCE, save_talker


@pytest.fixture(scope="session")
def talker(tmp_path_factory):
    folder = tmp_path_factory.mktemp("talker")
    (folder / "my.py").write_text(SOURCE)
    save_talker(folder / "model")
    return folder


@pytest.fixture(scope="session")
def with_tools(talker):
    return [
        f"model.path={talker / 'model'}",
        f"rollout.tools=[{talker}/my.py:add,{talker}/my.py:odd]",
        f"reward.function={talker}/my.py:counted",
        "rollout.max_new_tokens=90",
        "rollout.max_turns=3",
        "rollout.top_p=1",
    ]
