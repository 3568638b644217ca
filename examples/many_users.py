"""Questions about one document from asyncio tasks, which read it once. Usage: python examples/many_users.py ARTIFACT"""

import asyncio
import sys

import infc

HANDBOOK = (
    "Answer from this handbook. The office opens at eight and closes at six. Lunch is served at noon in the "
    "canteen on the second floor. Bicycles go in the cellar. Visitors sign in at the front desk."
)
QUESTIONS = "When does the office open?", "Where is the canteen?", "Where do bicycles go?"


async def ask(engine: infc.AsyncEngine, question: str) -> None:
    messages = [{"role": "system", "content": HANDBOOK}, {"role": "user", "content": question}]
    answer = await engine.generate(messages=messages, max_tokens=24, tenant="office")
    print(f"{question} {answer.text} ({answer.usage.cached_tokens} tokens were cached)")


async def main(artifact: str) -> None:
    async with infc.AsyncEngine(artifact) as engine:
        await asyncio.gather(*(ask(engine, question) for question in QUESTIONS))


asyncio.run(main(sys.argv[1]))
