"""Each key of `generation_config.json` is followed, or refused by name. transformers checks the rest."""

import pytest
from puppet import chat, load_puppet, say

import infermux


@pytest.mark.parametrize(
    ("rules", "text", "reason"),
    [
        ({"stop_strings": "cd"}, "ab", "stop"),
        ({"stop_strings": ["x", "d"]}, "abc", "stop"),
        ({"max_new_tokens": 2}, "ab", "length"),
        ({"max_length": 1}, "abcde", "stop"),
        ({"suppress_tokens": [66]}, "ab!de", "stop"),
        ({"bad_words_ids": [[65, 66], [64, 67]]}, "ab!de", "stop"),
        ({"min_new_tokens": 6}, "abcde!", "stop"),
        ({"num_beams": 1, "typical_p": 0.5, "use_cache": True, "suppress_tokens": None}, "abcde", "stop"),
    ],
)
def test_a_rule_is_followed(tmp_path, rules, text, reason):
    with load_puppet(tmp_path, generation=rules) as engine:
        response = say(chat(engine), "abcde", max_new_tokens=None)
    assert (response.text, response.finish_reason) == (text, reason)


def test_a_request_sets_its_own_length(tmp_path):
    with load_puppet(tmp_path, generation={"max_new_tokens": 2}) as engine:
        assert say(chat(engine), "abcde", max_new_tokens=4).text == "abcd"


@pytest.mark.parametrize(
    "rules",
    [
        {"num_beams": 4},
        {"typical_p": 0.5, "do_sample": True},
        {"suppress_tokens": [-1]},
        {"stop_strings": [""]},
    ],
)
def test_a_rule_that_cannot_be_followed_is_named(tmp_path, rules):
    with pytest.raises(infermux.ModelError, match=next(iter(rules))):
        load_puppet(tmp_path, generation=rules)
