"""Bytes to and from the streams that blobs are written and read as."""


async def pieces(*values):
    for value in values:
        yield value


async def join(chunks):
    return b"".join([chunk async for chunk in chunks])
