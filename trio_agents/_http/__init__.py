"""HTTP for every remote service: the transport, server-sent events and retries."""
