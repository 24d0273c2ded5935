"""Small wheels that stand in for vLLM, SGLang and torch, and a web server for their indexes and releases.

They are for what the real wheels cannot show without a GPU or GitHub: a proof that passes, the CUDA 12.9 build, and
indexes that misbehave. Their torch computes on matrices of one value, and notes its GPU for `Indexes.proofs`.
"""

import base64
import hashlib
import io
import json
import random
import re
import threading
import uuid
import zipfile
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import quote, unquote

TORCH = """
import os
float16 = "float16"
class Tensor:
    def __init__(self, side, value): self.side, self.value = side, value
    def __matmul__(self, other): return Tensor(self.side, self.side * self.value * other.value)
    def float(self): return self
    def mean(self): return self
    def item(self): return self.value
def full(shape, value, dtype, device):
    assert device == "cuda"
    return Tensor(shape[0], value)
with open({proofs!r}, "a") as log:
    print({version!r}, os.environ["CUDA_VISIBLE_DEVICES"], file=log)
"""
KERNEL = "def rms_norm(out, given, weight, epsilon): out.value = weight.value"
BROKEN_KERNEL = "def rms_norm(*_): raise RuntimeError('no kernel image is available for this device')"


def wheel(name, version, files=None, requires=(), script=False, tag="py3-none-any"):
    """Its file name and its bytes."""
    info = f"{name}-{version}.dist-info"
    files = {f"{name}/__init__.py": f"def main(): print({version!r})", **(files or {})}
    needs = "".join(f"Requires-Dist: {each}\n" for each in requires)
    files[f"{info}/METADATA"] = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{needs}"
    files[f"{info}/WHEEL"] = f"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: {tag}\n"
    if script:
        files[f"{info}/entry_points.txt"] = f"[console_scripts]\n{name} = {name}:main\n"
    files[f"{info}/RECORD"] = "".join(f"{path},,\n" for path in [*files, f"{info}/RECORD"])
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w") as archive:
        for path, content in files.items():
            archive.writestr(zipfile.ZipInfo(path), content)
    return f"{name}-{version}-{tag}.whl", packed.getvalue()


class _Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.do_GET()

    def do_GET(self):
        server, path = self.server, unquote(self.path).removeprefix(self.server.root)
        asked = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        start = int(asked[1]) if asked else 0
        server.asked.append((path, start))
        if (
            server.login
            and self.headers["Authorization"] != f"Basic {base64.b64encode(server.login).decode()}"
        ):
            return self.send_error(401)
        if path not in server.files:
            return self.send_error(404)
        whole = server.files[path]
        body = whole[start : int(asked[2]) + 1 if asked and asked[2] else None]
        self.send_response(206 if asked else 200)
        if asked:
            self.send_header("Content-Range", f"bytes {start}-{start + len(body) - 1}/{len(whole)}")
        self.send_header("Content-Type", "text/html" if path.endswith("/") else "application/octet-stream")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        with suppress(ConnectionError):
            if self.command == "GET":
                self.wfile.write(body[: len(body) // 2])
                if server.stall and server.stall in path and path.endswith(".whl"):
                    server.go_on.wait()
                self.wfile.write(body[len(body) // 2 :])
        return None

    def log_message(self, *_):
        pass


class Indexes(ThreadingHTTPServer):
    """The package index, PyTorch's and GitHub in one. `settings` points a server at it."""

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), _Handler)
        # A port comes round again, and a cache would take this for the index that had it before.
        self.root = f"/{uuid.uuid4()}"
        self.url = f"http://127.0.0.1:{self.server_address[1]}{self.root}"
        self.settings = {"package_index": f"{self.url}/simple", "pytorch_index": f"{self.url}/whl"}
        self.settings["github"] = self.url
        self.files, self.asked = {}, []
        self.login = None
        self.stall, self.go_on = None, threading.Event()
        """A wheel whose name holds `stall` stops halfway until `go_on` is set."""
        # Unique, so that no cache holds this torch from an earlier run.
        self._proofs = Path(folder) / f"proofs-{uuid.uuid4()}"

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.go_on.set()
        self.shutdown()
        self.server_close()

    @property
    def proofs(self):
        """The version of torch and the GPU of each."""
        lines = self._proofs.read_text().splitlines() if self._proofs.exists() else []
        return [tuple(line.split()) for line in lines]

    def add(self, made, index="simple", digest=True):
        name, content = made
        page = f"/{index}/{name.partition('-')[0].replace('_', '-')}/"
        self.files[page + name] = content
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            metadata = next(each for each in archive.namelist() if each.endswith("/METADATA"))
            self.files[f"{page}{name}.metadata"] = archive.read(metadata)
        fragment = f"#sha256={hashlib.sha256(content).hexdigest()}" * digest
        link = f'<a href="{quote(name)}{fragment}" data-core-metadata="true">{name}</a>\n'
        self.files[page] = self.files.get(page, b"") + link.encode()

    def release(self, version, wheels, digest=True):
        assets = []
        for name, content in wheels:
            self.files[f"/vllm-project/vllm/releases/download/v{version}/{name}"] = content
            sha256 = f"sha256:{hashlib.sha256(content).hexdigest()}" if digest else None
            assets.append({"name": name, "size": len(content), "digest": sha256})
        listing = json.dumps({"tag_name": f"v{version}", "assets": assets}).encode()
        self.files[f"/api/v3/repos/vllm-project/vllm/releases/tags/v{version}"] = listing

    def torch(self, version, ballast=0):
        code = TORCH.format(proofs=str(self._proofs), version=version)
        files = {"torch/__init__.py": code, "torch/ballast": random.Random(0).randbytes(ballast)}
        return wheel("torch", version, files)

    @staticmethod
    def vllm(version, kernel=KERNEL, **more):
        return wheel(
            "vllm", version, {"vllm/_custom_ops.py": kernel}, ["torch==2.13.0", "small"], True, **more
        )

    def stock(self, ballast=0):
        """The default versions of vLLM, in both builds, and of SGLang."""
        self.add(self.torch("2.13.0", ballast))
        self.add(wheel("small", "1.0"))
        self.add(self.vllm("0.32.0"))
        self.add(self.torch("2.13.0+cu129"), "whl/cu129", digest=False)
        self.add(wheel("small", "2.0"), "whl/cu129")
        tags = [f"cp38-abi3-manylinux_2_31_{machine}" for machine in ("aarch64", "x86_64")]
        self.release("0.32.0", [self.vllm("0.32.0+cu129", tag=tag) for tag in tags])
        self.add(wheel("sgl_kernel", "1.0b2"))
        self.add(wheel("sglang", "0.5.9", script=True))
        self.add(wheel("sglang", "0.5.23", requires=["torch", "sgl-kernel>=1.0b1"], script=True))
        return self
