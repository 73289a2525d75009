"""The admin process, as its node launches it."""

import asyncio
import socket

from ascend_store.admin.line import Line


async def main() -> None:
    line = Line(socket.socket(fileno=0))
    await line.started()
    line.say(is_listening=True)
    await line.ended.wait()


if __name__ == "__main__":
    asyncio.run(main())
