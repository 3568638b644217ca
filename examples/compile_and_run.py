"""Compile a model for this machine from Python, and ask it a question."""

import infc

artifact = infc.compile("HuggingFaceTB/SmolLM2-135M-Instruct", target="auto", quant="q8_0", max_context=2048)
with infc.Engine(artifact) as engine:
    answer = engine.generate(
        messages=[{"role": "user", "content": "What is the capital of France?"}], max_tokens=60
    )
print(answer.text)
print(answer.usage)
