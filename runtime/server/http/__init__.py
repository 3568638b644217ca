"""The HTTP layer under every route: middleware, limits on connections and bodies, and streaming."""
