"""Upper bound on throughput: uvicorn reads a request and sends a constant response."""

HEADERS = [(b"content-type", b"application/json"), (b"content-length", b"10")]


async def app(scope, receive, send):
    await receive()
    await send({"type": "http.response.start", "status": 200, "headers": HEADERS})
    await send({"type": "http.response.body", "body": b'{"pd":0.5}'})
