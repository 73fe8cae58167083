"""The sandbox of chat templates allows what Transformers' allows, and no more."""

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from lorafleet_router.text import template

MESSAGES = [{"role": "user", "content": "Hi"}]


def render_in_transformers(source):
    return render_jinja_template([MESSAGES], chat_template=source)[0][0]


@pytest.mark.parametrize(
    "source",
    [
        "{% set n = namespace({'a': 1}, self=2) %}{% set n.a = n.a + n.self %}{{ n.a }}",
        "{{ dict([('a', 1)], b=2) }} {{ dict.fromkeys('ab', 0) }} {{ dict.get is defined }}",
        "{{ messages | tojson(false, 2, none, true) }} {{ messages | tojson(separators=(',', ':')) }}",
    ],
)
def test_what_transformers_renders_is_rendered_alike(source):
    assert template.render(source, MESSAGES, {}) == render_in_transformers(source)


@pytest.mark.parametrize(
    "source",
    [
        "{{ namespace(_x=1) }}",
        "{{ namespace({'_x': 1}) }}",
        "{% set n = namespace() %}{% set n._x = 1 %}",
        "{% set n = namespace() %}{% set n._x %}text{% endset %}",
        "{{ dict.update({}, a=1) }}",
        "{{ messages | tojson(default=range) }}",
        "{{ messages.append(1) }}",
    ],
)
def test_what_transformers_refuses_is_refused(source):
    with pytest.raises(Exception) as expected:
        render_in_transformers(source)
    with pytest.raises(expected.type):
        template.render(source, MESSAGES, {})
