"""Two replicas and a prefill worker behind one engine. Usage: python examples/replicas.py ARTIFACT [RAY_ADDRESS]

Without an address they share this machine.
"""

import sys

import infc

REPORT = "The ferry left at nine, and the sea was calm. " * 8
QUESTIONS = (
    f"{REPORT}When did the ferry leave?",
    f"{REPORT}How was the sea?",
    "Name a colour.",
    "Name a fruit.",
)

artifact, cluster = sys.argv[1], sys.argv[2] if len(sys.argv) > 2 else None
with infc.Engine(artifact, cluster=cluster, replicas=2, prefill=artifact, prefill_from=64) as engine:
    chats = ({"messages": [{"role": "user", "content": text}], "max_tokens": 16} for text in QUESTIONS)
    for answer in engine.generate_batch(chats):
        print(answer if isinstance(answer, infc.InfcError) else answer.text)
    for worker in engine.statistics().workers:
        if counts := worker.statistics:
            handed = counts.page_hits.get("prefill", 0)
            print(
                f"{worker.name}: {counts.prompt_tokens} prompt tokens, {handed} pages from the prefill worker"
            )
