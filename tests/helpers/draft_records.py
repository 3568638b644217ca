"""Records the drafts that an engine verifies."""

from infc.runtime.speculation.policy import SpeculationPolicy


def drafts_of(engine, monkeypatch, prompt, new):
    """For each draft of a greedy answer, the tokens before it and its own."""
    seen, observe = [], SpeculationPolicy.observe

    def note(self, chunk, accepted):
        seen.append((chunk.sequence.tokens[: chunk.end].tolist(), chunk.draft.tokens))
        observe(self, chunk, accepted)

    with monkeypatch.context() as patch:
        patch.setattr(SpeculationPolicy, "observe", note)
        engine.generate(prompt, max_tokens=new, ignore_eos=True)
    return seen
