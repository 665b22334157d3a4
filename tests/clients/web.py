"""An application for uvicorn, each of whose workers has a client."""

import os

from starlette.applications import Starlette
from starlette.responses import JSONResponse
from starlette.routing import Route

from harness import aio
from tests.clients import counting

journal = aio.connect(os.environ["JOURNAL"], counting.app)


async def order(request):
    id = request.path_params["id"]
    if request.method == "PUT":
        await journal.start(counting.double(int(id)), id=id)
    found = await journal.handle(id)
    result = await found.result() if "wait" in request.query_params else None
    return JSONResponse({"worker": os.getpid(), "id": found.id, "result": result})


app = Starlette(routes=[Route("/{id}", order, methods=["GET", "PUT"])])
