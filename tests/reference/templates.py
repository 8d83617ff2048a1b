"""Writes tests/fixtures/templates.json: small templates with the text that transformers renders for each.

python tests/reference/templates.py
"""

import json
from pathlib import Path

from transformers.utils.chat_template_utils import render_jinja_template

MESSAGES = [
    {"role": "user", "content": 'It\'s <b> & "é" 😀\n', "z": {"b": [1, 2.5, None, True], "a": {}, "c": "it's"}},
]
TEMPLATES = [
    "{% for m in messages %}\r\n  {% if true %}\r\n{{ m.role }}\r{{ 'a\r\nb' }}\r\n  {% endif %}\r\n{% endfor %}\r\n",
    "{{ messages | tojson }}",
    "{{ messages | tojson(ensure_ascii=true, sort_keys=true) }} {{ 'é' | tojson(true) }}",
    "{{ messages | tojson(indent=2) }} {{ [1] | tojson(indent=0) }} {{ [1] | tojson(indent='\t') }}",
    "{{ messages | tojson(separators=(',', ':'), ensure_ascii=False) }} {{ '<' + ('a' | tojson) }}",
    "{{ messages }} {{ messages[0].z | string }} {{ none }} {{ true }} {{ nothing }}",
    "{% for v in [none, nothing, 'a', 1, true, [], {}] %}"
    "{{ v is iterable }}{{ v is sequence }}{{ v is number }} {% endfor %}",
    "{% if tools is iterable and tools | length > 0 %}some{% else %}none{% endif %}"
    " {{ nothing | length }} {{ 'é' | length }}",
    "{% for key, value in messages[0].z.items() %}{{ key }}{% endfor %} {{ {'b': 1, 'a': 2} | tojson }}",
    "a{%generation%}b{%- endgeneration -%} c {% generation %}\nd{% endgeneration %} the generation %}",
    "{{ 'ab'.removeprefix('a') }}{{ 'ab'.removesuffix('a') }} {{ 'a b'.split()[-1] }} {{ 'abc'[::-1] }}",
]

cases = [
    {"template": own, "messages": MESSAGES, "text": render_jinja_template([MESSAGES], chat_template=own)[0][0]}
    for own in TEMPLATES
]
path = Path(__file__).resolve().parents[1] / "fixtures" / "templates.json"
path.write_text("[\n" + ",\n".join(map(json.dumps, cases)) + "\n]\n")
