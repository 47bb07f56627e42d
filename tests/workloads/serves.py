"""An embedding server. Usage: serves.py FRAMEWORK PORT leak|clean [module|functions]"""

import sys

import torch

model = torch.nn.Sequential(torch.nn.Embedding(1000, 64), torch.nn.Linear(64, 64)).eval()
table = torch.randn(1000, 64)
ANSWERS = []


def embed():
    with torch.inference_mode():
        ids = torch.randint(1000, (16,))
        vectors = table[ids] @ table[:64] if "functions" in sys.argv else model(ids) + model(ids)
    if "leak" in sys.argv:
        ANSWERS.append(vectors)
    return str(float(vectors.sum()))


def threads(port):
    from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            body = (embed() if self.path == "/embed" else "up").encode()
            self.send_response(200)
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    ThreadingHTTPServer(("127.0.0.1", port), Handler).serve_forever()


def fastapi(port):
    import uvicorn
    from fastapi import FastAPI

    app = FastAPI()
    app.get("/embed")(embed)
    app.get("/up")(lambda: "up")
    uvicorn.run(app, host="127.0.0.1", port=port, log_level="warning")


def aiohttp(port):
    from aiohttp import web

    async def answer(request):
        return web.Response(text=embed() if request.path == "/embed" else "up")

    app = web.Application()
    app.router.add_get("/{path}", answer)
    web.run_app(app, host="127.0.0.1", port=port, print=None)


def gunicorn(port):
    from gunicorn.app.base import BaseApplication

    def app(environment, start):
        start("200 OK", [])
        return [(embed() if environment["PATH_INFO"] == "/embed" else "up").encode()]

    class Server(BaseApplication):
        def load_config(self):
            self.cfg.set("bind", f"127.0.0.1:{port}")

        def load(self):
            return app

    Server().run()


if __name__ == "__main__":
    torch.set_num_threads(1)
    globals()[sys.argv[1]](int(sys.argv[2]))
