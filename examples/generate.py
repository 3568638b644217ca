"""Stream one answer, then run a batch. Usage: python examples/generate.py ARTIFACT"""

import sys

import infc

with infc.Engine(sys.argv[1]) as engine:
    question = [{"role": "user", "content": "What is the capital of France?"}]
    for delta in engine.stream(messages=question, max_tokens=60):
        print(delta.text, end="", flush=True)
    print()

    prompts = [f"The capital of {country} is" for country in ("Italy", "Japan", "Peru")]
    requests = [infc.Request(prompt=prompt, max_tokens=8, stop=["."]) for prompt in prompts]
    for prompt, result in zip(prompts, engine.generate_batch(requests), strict=True):
        print(prompt + result.text if isinstance(result, infc.Completion) else result)
