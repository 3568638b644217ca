"""A page's key is a hash of all that its bytes depend on: the model, adapter, tenant and tokens up to its end."""

from array import array
from hashlib import blake2b

from infc.formats.kv_cache import PAGE_TOKENS

KEY_BYTES = 20


def digest(data: bytes) -> bytes:
    return blake2b(data, digest_size=KEY_BYTES).digest()


def tenant_seed(
    identity: bytes, tenant: str | None, group: str | None = None, adapter: int = 0, salt: str | None = None
) -> bytes:
    """The hash from which a tenant's or a cache group's keys start. `identity` stands for the artifact and devices."""
    name = "@" + group if group is not None else "" if tenant is None else ":" + tenant
    name = f"#{adapter}{name}" if adapter else name
    seed = digest(digest(identity) + name.encode(errors="surrogatepass"))
    # As a hash, a salt is shorter than a page, so it cannot stand for a prompt's first tokens.
    return digest(seed + digest(salt.encode(errors="surrogatepass"))) if salt else seed


def extend_keys(keys: list[bytes], seed: bytes, tokens: "array[int]") -> None:
    """Add the keys of the full pages that have none yet."""
    for start in range(len(keys) * PAGE_TOKENS, len(tokens) - PAGE_TOKENS + 1, PAGE_TOKENS):
        keys.append(digest((keys[-1] if keys else seed) + tokens[start : start + PAGE_TOKENS].tobytes()))
