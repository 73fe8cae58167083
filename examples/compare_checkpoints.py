"""Print the loss of a run's checkpoints. Usage: python compare_checkpoints.py SERVER_URL RUN DATA.jsonl"""

import json
import sys
from pathlib import Path
from statistics import mean
from urllib.request import Request, urlopen

url, run, data_file = sys.argv[1:]
examples = [json.loads(line) for line in Path(data_file).read_text().splitlines()]


def call(route, body=None):
    data = json.dumps(body).encode() if body else None
    with urlopen(Request(url + route, data, {"Content-Type": "application/json"})) as response:
        return json.load(response)


def answer_logprobs(model, example):
    """The logprob that the model gives to each token of the example's answer."""
    chat = [{"role": "user", "content": example["question"]}]
    prompt = call("/tokenize", {"model": model, "messages": chat})["tokens"]
    answer = call("/tokenize", {"model": model, "prompt": example["answer"], "add_special_tokens": False})["tokens"]
    # With echo and max_tokens 0, the server scores the tokens that it is given, and generates none.
    body = {"model": model, "prompt": prompt + answer, "echo": True, "logprobs": 0, "max_tokens": 0}
    [choice] = call("/v1/completions", body)["choices"]
    return choice["logprobs"]["token_logprobs"][len(prompt) :]


base, *adapters = [model["id"] for model in call("/v1/models")["data"]]
checkpoints = [name for name in adapters if name.startswith(f"{run}/checkpoint-")]
checkpoints.sort(key=lambda name: int(name.rpartition("-")[2]))

for model in [base, *checkpoints]:
    loss = -mean(logprob for example in examples for logprob in answer_logprobs(model, example))
    print(f"{loss:6.3f}  {model}")
