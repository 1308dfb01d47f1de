"""ChaCha20 keys for `jax.random`, and binding a key to the data that it will hide."""

from splinterjax.keys.binding import bind_key
from splinterjax.keys.secret import key_from_words, require_key, require_secret_key, secret_key

__all__ = ["bind_key", "key_from_words", "require_key", "require_secret_key", "secret_key"]
